// What a print holds in place of a sample browser.

// browser.css hides the list's further rows.
const ROWS_PRINTED = 10;
const WORST_PRINTED = 3;

function onPaper(byId, data, state) {
  const { noun, total } = byId("samples").dataset;
  const chosenIn = (key) => byId(key).selectedOptions[0].text;

  function contents(matching, sorted) {
    const typed = byId("search").value.trim();
    const filters = [
      ...(typed ? [`the text “${typed}”`] : []),
      ...(byId("group").value ? [`${byId("group").dataset.noun} “${chosenIn("group")}”`] : []),
      ...(byId("show").value ? [`only “${chosenIn("show")}”`] : []),
    ];
    const order = sorted < 0 ? "by id" : `by “${chosenIn("sort")}”, ${chosenIn("order").toLowerCase()}`;
    const held = format(data.samples.length);
    const pool = data.samples.length < total ? `${held} ${noun} that the file holds, out of ${format(Number(total))}` : `${held} ${noun}`;
    const count = format(Math.min(matching.length, ROWS_PRINTED));
    if (!filters.length) return `This print lists ${count} of the ${pool}, ${order}. No filter is set.`;
    return `Filter: ${filters.join("; ")}. It matches ${format(matching.length)} of the ${pool}. This print lists ${count} of those, ${order}.`;
  }

  function inFull(heading, sample, view) {
    const article = byId("sample").cloneNode(true);
    [article, ...article.querySelectorAll("[id]")].forEach((one) => one.removeAttribute("id"));
    article.querySelector("h3").append(" under ", ...groupLabel(data, sample), " ", ...flags(sample));
    article.querySelector("h3").prepend(`${heading}: `);
    drawSample(article, data, sample, view);
    return article;
  }

  function draw() {
    const { matching, view, sorted, chosen } = state();
    const at = sorted < 0 ? (data.ranked[0] ?? -1) : sorted;
    const measured = matching.filter((sample) => sample.values[at] !== null);
    const worst = (measured.length ? measured : [...matching]).sort(ordering(data, at, "worst")).slice(0, WORST_PRINTED);
    const isRanked = at >= 0 && measured.length > 0;
    const which = isRanked ? `the worst by “${data.metrics[at].label}”` : "the first";
    const also = chosen && !worst.includes(chosen) ? [chosen] : [];
    const told = [worst.length && `${which} (${worst.length})`, also.length && "the one that was open"].filter(Boolean);
    byId("contents").textContent = contents(matching, sorted) + (told.length ? ` In full below: ${told.join(", and ")}.` : "");
    byId("in-full").replaceChildren(
      ...worst.map((sample, place) => inFull(`${isRanked ? "Worst" : "No."} ${place + 1}`, sample, view)),
      ...also.map((sample) => inFull("Open", sample, view)),
    );
  }

  addEventListener("beforeprint", draw);
  addEventListener("afterprint", () => byId("in-full").replaceChildren());
  // Some ways of making a PDF only switch the medium.
  matchMedia("print").addEventListener("change", ({ matches }) => (matches ? draw() : byId("in-full").replaceChildren()));
}
