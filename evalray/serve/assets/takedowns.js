// The admin's view: adding, listing and withdrawing protected documents.

import { call } from "./api.js";
import { $, counted, documentName, fromTemplate, isConfirmed } from "./dom.js";
import { onSubmit, say, setAvailable } from "./dom.js";
import { offerExamples } from "./examples.js";
import { fill } from "./storage.js";

const PAGE_SIZE = 20;
const PROTECT_SECONDS = 120;
// Withdrawing rebuilds a part of the index.
const WITHDRAW_SECONDS = 900;

// The id after which each page begins, from the second page to the one shown.
let trail = [];
let lastId = null;
let latest = 0;
let onChange = null;

export function startTakedowns(afterChange) {
  onChange = afterChange;
  onSubmit($("protect"), protect);
  $("previous").addEventListener("click", () => list(trail.slice(0, -1)));
  $("next").addEventListener("click", () => list([...trail, lastId]));
  $("refresh").addEventListener("click", () => list(trail));
}

export function unlockTakedowns(isAdmin) {
  $("locked").hidden = isAdmin;
  $("unlocked").hidden = !isAdmin;
  if (isAdmin) list([]);
  else offerExamples([]);
}

async function list(wanted) {
  const attempt = ++latest;
  const query = new URLSearchParams({ limit: PAGE_SIZE });
  if (wanted.length) query.set("after", wanted.at(-1));
  try {
    const page = await call("GET", `blocklist?${query}`);
    if (attempt !== latest) return;
    if (!page.data.length && wanted.length) return list(wanted.slice(0, -1));
    [trail, lastId] = [wanted, page.last_id];
    draw(page);
  } catch (error) {
    if (attempt !== latest) return;
    // The document after which the page began may have been withdrawn.
    if ([400, 404].includes(error.status) && wanted.length) return list([]);
    say($("list-problem"), `The list could not be read. ${error.message}`, true);
  }
}

function draw({ data, total, has_more: hasMore }) {
  const isPaged = hasMore || trail.length > 0;
  const page = isPaged ? `, page ${trail.length + 1}` : "";
  say($("total"), `${counted(total, "protected document")}${page}`);
  say($("list-problem"), "");
  $("documents").replaceChildren(...data.map(row));
  $("previous").hidden = $("next").hidden = !isPaged;
  setAvailable($("previous"), trail.length > 0);
  setAvailable($("next"), hasMore);
  offerExamples(data);
}

function row({ id, words, excerpt }) {
  const [node, size] = [fromTemplate("listed"), counted(words, "word")];
  say(node.querySelector(".id"), id);
  say(node.querySelector(".size"), excerpt === null ? `${size}, text not kept` : size);
  say(node.querySelector(".excerpt"), excerpt ?? "");
  const button = node.querySelector("button");
  button.ariaLabel = `Withdraw ${id}`;
  button.addEventListener("click", () => withdraw(id, button));
  return node;
}

function protect() {
  const [text, id] = [$("document").value, $("document-id").value.trim() || undefined];
  change($("protect").querySelector("button"), "Protecting…", async () => {
    const saved = await call("POST", "blocklist", { text, id }, PROTECT_SECONDS);
    // The next takedown may have been typed meanwhile.
    if ($("document").value === text) {
      fill($("document"), "");
      fill($("document-id"), "");
    }
    const outcome = saved.added ? "Now protecting " : "Already protected as ";
    const words = [outcome, documentName(saved.id), [".", ...saved.warnings].join(" ")];
    say($("outcome"), words, saved.warnings.length > 0);
  });
}

async function withdraw(id, button) {
  const question = ["Stop protecting ", documentName(id), "? Replies may then quote it freely."];
  if (!(await isConfirmed(question, "Withdraw"))) return;
  change(button, "Withdrawing, which takes minutes in a large library…", async () => {
    await call("DELETE", `blocklist/${encodeURIComponent(id)}`, undefined, WITHDRAW_SECONDS);
    say($("outcome"), ["No longer protecting ", documentName(id), "."]);
  });
  // The button is about to go, and the outcome may be off the screen.
  $("outcome").focus();
}

async function change(button, progress, act) {
  if (button.getAttribute("aria-disabled") === "true") return;
  setAvailable(button, false);
  say($("outcome"), progress);
  try {
    await act();
  } catch (error) {
    const doubt = error.status ? "" : " The change may still have been made: refresh the list.";
    say($("outcome"), `${error.message}${doubt}`, true);
  }
  setAvailable(button, true);
  onChange();
  list(trail);
}
