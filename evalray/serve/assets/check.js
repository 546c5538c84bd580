// The view that checks a pasted text.

import { $, onSubmit, say } from "./dom.js";
import { marked } from "./marks.js";
import { QuoteCheck } from "./quotes.js";
import { load, save } from "./storage.js";

let check = new QuoteCheck();

export function startCheck() {
  $("checked").hidden = !load("is-checked", false);
  onSubmit($("check-form"), () => {
    setShown(true);
    checkPasted();
  });
  $("pasted-words").addEventListener("input", checkPasted);
  // A verdict must not stand beside a text that it was not about.
  $("pasted").addEventListener("input", () => setShown(false));
}

export async function checkPasted() {
  if ($("checked").hidden) return;
  const [own, text] = [(check = new QuoteCheck()), $("pasted").value];
  const draw = () => {
    say($("checked").querySelector(".verdict"), own.verdict(text, checkPasted));
    say($("checked").querySelector(".text"), marked(text, own));
  };
  const checking = own.run(text, $("pasted-words").valueAsNumber);
  draw();
  await checking;
  if (own === check) draw();
}

function setShown(isShown) {
  $("checked").hidden = !isShown;
  save("is-checked", isShown);
}
