// The choice among the methods on offer.

import { UNPROTECTED } from "./conversation.js";
import { $, element } from "./dom.js";
import { load, save } from "./storage.js";

// Those turned off are kept, so that a method which is new on offer starts as chosen.
const declined = new Set(load("declined", []));
let offered = [];

export const chosenMethods = () => offered.filter((name) => !declined.has(name));

export const hasMethods = () => offered.length > 0;

export function offerMethods(names) {
  // The unprotected answer comes first, since the others are read against it.
  offered = names.toSorted((a, b) => (b === UNPROTECTED) - (a === UNPROTECTED));
  $("methods").replaceChildren($("methods").firstElementChild, ...offered.map(checkbox));
  $("methods").hidden = !hasMethods();
  $("no-baseline").hidden = !hasMethods() || offered.includes(UNPROTECTED);
}

function checkbox(name) {
  const onchange = ({ target }) => {
    if (target.checked) declined.delete(name);
    else declined.add(name);
    save("declined", [...declined]);
  };
  const box = element("input", { type: "checkbox", checked: !declined.has(name), onchange });
  return element("label", {}, box, name);
}
