// The view in which the chosen methods answer side by side, turn by turn.

import { Card } from "./card.js";
import { isOpen, newTurn, turnsBefore, write } from "./conversation.js";
import { $, fromTemplate, isConfirmed, onSubmit, say, setAvailable } from "./dom.js";
import { chosenMethods, hasMethods } from "./methods.js";
import { fill, load, save } from "./storage.js";

const HINTS = {
  chat: "Ask anything. Each method keeps its own side of the conversation.",
  continue: "Paste the start of a text, and see how each method goes on.",
};
const turns = load("turns", []);
// One list of cards for each turn.
const cards = [];
let running = null;

export function startCompare() {
  for (const turn of turns) {
    for (const answer of turn.answers.filter(isOpen)) answer.state = "stopped";
    show(turn);
  }
  onSubmit($("ask"), generate);
  $("again").addEventListener("click", repeat);
  $("clear").addEventListener("click", clear);
  $("stop").addEventListener("click", () => running?.abort());
  addEventListener("keydown", ({ key }) => {
    if (key === "Escape" && !$("confirm").open) running?.abort();
  });
  $("words").addEventListener("input", checkAnswers);
  $("mode").addEventListener("input", drawControls);
  addEventListener("pagehide", () => save("turns", turns));
  drawControls();
}

export function checkAnswers() {
  for (const card of cards.flat()) card.check();
}

function generate() {
  if (!isReady()) return;
  const [mode, prompt] = [$("mode").value, $("prompt").value];
  // A text to continue stays, since the next try is usually a variation of it.
  if (mode === "chat") fill($("prompt"), "");
  ask(mode, prompt);
}

function repeat() {
  if (!isReady()) return;
  const { mode, prompt } = turns.at(-1);
  dropFrom(turns.length - 1);
  ask(mode, prompt);
}

async function clear() {
  if (!(await isConfirmed("Discard this conversation's prompts and answers?", "Discard"))) return;
  dropFrom(0);
  say($("progress"), "");
  drawControls();
  $("prompt").focus();
}

function isReady() {
  if (running) return false;
  if (chosenMethods().length) {
    return [...document.querySelectorAll("[form=ask]")].every((field) => field.reportValidity());
  }
  const advice = hasMethods() ? "Choose a method." : "Not connected: see the top of the page.";
  say($("progress"), advice, true);
  return false;
}

async function ask(mode, prompt) {
  const turn = newTurn({ mode, prompt, ...settings() }, chosenMethods());
  turns.push(turn);
  running = new AbortController();
  const node = show(turn);
  drawControls();
  say($("progress"), "Generating…");
  node.scrollIntoView();
  // One at a time: a model can round differently in different batches, and so change its words.
  for (const card of cards.at(-1)) {
    save("turns", turns);
    await write(card.answer, turn, card.earlier, running.signal, () => card.update());
    card.update();
    for (const other of cards.at(-1)) other.draw();
  }
  save("turns", turns);
  const failed = turn.answers.filter(({ state }) => state === "failed").length;
  const outcome = failed ? `${failed} of ${turn.answers.length} failed.` : "Done.";
  say($("progress"), running.signal.aborted ? "Stopped." : outcome, failed > 0);
  running = null;
  drawControls();
}

function settings() {
  const number = (id) => ($(id).value === "" ? undefined : $(id).valueAsNumber);
  return {
    system: $("system").value.trim(),
    tokens: number("tokens"),
    temperature: number("temperature"),
    seed: number("seed") ?? Math.floor(Math.random() * 2 ** 31),
  };
}

function show(turn) {
  const [node, earlier] = [fromTemplate("turn"), turnsBefore(turns, turn)];
  const title = turn.mode === "chat" ? `Turn ${earlier.length + 1}` : "Continuation";
  const temperature = `temperature ${turn.temperature ?? "default"}`;
  say(node.querySelector("h2"), `${title} · ${temperature} · seed ${turn.seed}`);
  say(node.querySelector(".asked"), turn.prompt);
  cards.push(turn.answers.map((answer) => new Card(answer, turn, earlier)));
  for (const card of cards.at(-1)) {
    card.draw();
    node.querySelector(".cards").append(card.node);
  }
  $("turns").append(node);
  return node;
}

function dropFrom(index) {
  turns.splice(index);
  cards.splice(index);
  for (const node of [...$("turns").children].slice(index)) node.remove();
  save("turns", turns);
}

function drawControls() {
  const losesFocus = !running && document.activeElement === $("stop");
  if (losesFocus) $("generate").focus({ preventScroll: true });
  $("stop").hidden = !running;
  for (const id of ["generate", "again", "clear"]) setAvailable($(id), !running);
  for (const id of ["again", "clear", "legend"]) $(id).hidden = !turns.length;
  $("system-field").hidden = $("mode").value !== "chat";
  $("prompt").placeholder = HINTS[$("mode").value];
}
