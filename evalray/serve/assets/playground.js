// Joins the playground's parts, and shows the view that the address names.

import { startAccess } from "./access.js";
import { checkPasted, startCheck } from "./check.js";
import { checkAnswers, startCompare } from "./compare.js";
import { $, ignoreStrayClicks } from "./dom.js";
import { startExamples } from "./examples.js";
import { offerMethods } from "./methods.js";
import { keepFields } from "./storage.js";
import { startTakedowns, unlockTakedowns } from "./takedowns.js";

function showView() {
  const links = [...$("views").children];
  const current = links.find(({ hash }) => hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    $(`${link.hash.slice(1)}-view`).hidden = link !== current;
  }
}

// Verdicts are never stored, since the blocklist may have changed.
function checkEverything() {
  checkAnswers();
  checkPasted();
}

keepFields();
ignoreStrayClicks();
startCompare();
startExamples();
startCheck();
startTakedowns(checkEverything);
startAccess((methods, isAdmin) => {
  offerMethods(methods);
  unlockTakedowns(isAdmin);
  checkEverything();
});
checkEverything();
addEventListener("hashchange", showView);
showView();
