// A text as nodes, with its quotes marked. Offsets count code points, as the server's do.

import { element } from "./dom.js";

/** `departure` is the offset, if any, at which the text leaves the unprotected answer. */
export function marked(text, { quotes, sources }, departure = null) {
  const characters = [...text];
  const whole = document.createDocumentFragment();
  const slice = (start, end) => characters.slice(start, end).join("");
  const between = (start, end) =>
    departure !== null && start <= departure && departure < end
      ? [slice(start, departure), sign(), slice(departure, end)]
      : [slice(start, end)];

  let at = 0;
  for (const { start, end, document: source } of quotes.toSorted((a, b) => a.start - b.start)) {
    if (end <= at) continue;
    const mark = element("mark", {}, ...between(Math.max(at, start), end));
    if (sources.length > 1) mark.dataset.source = sources.indexOf(source) + 1;
    whole.append(...between(at, start), mark);
    at = end;
  }
  // One past the end, for an answer that stops where the unprotected one goes on.
  whole.append(...between(at, characters.length + 1));
  return whole;
}

const sign = () =>
  element("span", { className: "departure", role: "img", ariaLabel: "departs here" });
