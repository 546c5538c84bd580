// Sorting the table of works, unfolding for paper, and starting the rest.

// Numbers sort from the largest and words from A, or the other way on a second click.
function sortable(table) {
  const headings = Array.from(table.tHead.rows[0].cells);
  const [body] = table.tBodies;
  const ranked = Array.from(body.rows);
  // The column's number from 1, negative if it descends, or 0 for the report's own order.
  let sorted = 0;

  function sort(column) {
    const [at, sign] = [Math.abs(column) - 1, Math.sign(column)];
    if (column === sorted) return;
    sorted = column;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    if (!column) return body.append(...ranked);
    headings[at].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const isNumber = headings[at].classList.contains("number");
    const order = (a, b) => (isNumber ? a.dataset.value - b.dataset.value : naturally(a.textContent, b.textContent));
    // An empty cell is neither the least nor the most, so it comes last.
    const compare = (a, b) => !a.textContent - !b.textContent || sign * order(a, b) || 0;
    body.append(...[...ranked].sort((a, b) => compare(a.cells[at], b.cells[at])));
  }

  headings.forEach((heading, at) =>
    heading.addEventListener("click", () => {
      sort(Math.abs(sorted) === at + 1 ? -sorted : (at + 1) * (heading.classList.contains("number") ? -1 : 1));
      address.save(table.id);
    }),
  );
  address.parts.push({
    read(query) {
      const column = Number(query.get(table.id));
      sort(headings[Math.abs(column) - 1] ? column : 0);
    },
    write: (query) => sorted && query.set(table.id, sorted),
  });
  addEventListener("beforeprint", () => {
    const order = sorted ? `by “${headings[Math.abs(sorted) - 1].textContent}”` : "with the worst first";
    table.caption.textContent = `Sorted ${order}. Below the table is what came out of works that leaked.`;
  });
}

// Paper cannot be unfolded.
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open], .folded *, .shades *)");
  closed.forEach((box) => (box.open = true));
  addEventListener("afterprint", () => closed.forEach((box) => (box.open = false)), { once: true });
});

document.querySelectorAll("[data-sortable]").forEach(sortable);
document.querySelectorAll("[data-browser]").forEach((section) => browse(section.dataset.browser));
address.start();
