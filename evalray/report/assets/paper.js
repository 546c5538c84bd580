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
    const ranked = (measured.length ? measured : [...matching]).sort(ordering(data, at, "worst"));
    // Side by side, one sample brings its whole row.
    const keyOf = (sample) => (view.beside ? sample.input : sample);
    const seen = new Set();
    const worst = ranked.filter((sample) => seen.size < WORST_PRINTED && !seen.has(keyOf(sample)) && seen.add(keyOf(sample)));
    const isRanked = at >= 0 && measured.length > 0;
    const which = isRanked ? `the ${worst.length} worst by “${data.metrics[at].label}”` : `the first ${worst.length}`;
    const also = chosen && !seen.has(keyOf(chosen)) ? [chosen] : [];
    const told = [worst.length && which, also.length && "the one that was open"].filter(Boolean);
    byId("contents").textContent = contents(matching, sorted) + (told.length ? ` In full below: ${told.join(", and ")}.` : "");
    byId("in-full").replaceChildren(
      ...worst.map((sample, place) => inFull(`${isRanked ? "Worst" : "No."} ${place + 1}`, sample, view)),
      ...also.map((sample) => inFull("Open", sample, view)),
    );
  }

  const clear = () => byId("in-full").replaceChildren();
  let isPrinting = false;
  addEventListener("beforeprint", () => ((isPrinting = true), draw()));
  addEventListener("afterprint", () => ((isPrinting = false), clear()));
  // Some ways of making a PDF only switch the medium. During a print Chromium switches it back and
  // forth, and a change to the page then would cut off the print's end.
  matchMedia("print").addEventListener("change", ({ matches }) => isPrinting || (matches ? draw() : clear()));
}
