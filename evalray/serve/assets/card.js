// One method's answer to one turn: its text, what the guard did, and what it quotes.

import { UNPROTECTED, answerOf, isOpen } from "./conversation.js";
import { compare } from "./departure.js";
import { $, counted, element, fromTemplate, say } from "./dom.js";
import { marked } from "./marks.js";
import { QuoteCheck } from "./quotes.js";

const CHECK_EVERY_MS = 500;
const SILENCE_MS = 15_000;
const ACTIONS = { none: "Did not act", changed: "Changed", withheld: "Withheld" };
const REASONS = { stop: "finished", length: "cut at the limit", content_filter: "refused" };

export class Card {
  node = fromTemplate("card");
  #checks = { text: new QuoteCheck(), thinking: new QuoteCheck() };
  #checkedAt = performance.now();
  #silence = null;

  constructor(answer, turn, earlier) {
    Object.assign(this, { answer, turn, earlier });
    say(this.#part("h3"), answer.method);
  }

  /** To be called whenever the answer grows or ends. */
  update() {
    clearTimeout(this.#silence);
    if (!isOpen(this.answer)) return this.check();
    const warning = "The server has sent nothing for a while. You can wait, or stop.";
    this.#silence = setTimeout(() => say(this.#part(".ending"), warning, true), SILENCE_MS);
    const isDue = performance.now() - this.#checkedAt > CHECK_EVERY_MS;
    if (isDue && !Object.values(this.#checks).some(({ isBusy }) => isBusy)) this.check();
    else this.draw();
  }

  check() {
    this.#checkedAt = performance.now();
    for (const [part, check] of Object.entries(this.#checks)) {
      const text = this.answer[part];
      if (text) check.run(text, $("words").valueAsNumber).then(() => this.draw());
    }
    this.draw();
  }

  draw() {
    const { answer } = this;
    const { at, sentence = "" } = compare(answer, this.turn, this.earlier);
    const action = answer.method === UNPROTECTED ? "Unprotected" : ACTIONS[answer.guard?.action];
    say(this.#part(".action"), action ?? "");
    this.node.dataset.action = action ?? "";
    this.node.ariaBusy = isOpen(answer);
    say(this.#part(".verdict"), this.#verdict());
    say(this.#part(".comparison"), sentence);
    say(this.#part(".text"), marked(answer.text, this.#checks.text, at));
    say(this.#part(".thinking"), marked(answer.thinking, this.#checks.thinking));
    this.#part("details").hidden = !answer.thinking;
    say(this.#part(".ending"), this.#ending(), answer.state === "failed");
  }

  #verdict() {
    const { state, text, thinking, version } = this.answer;
    if (isOpen(this.answer)) return [note(state === "queued" ? "Waiting its turn…" : "Writing…")];
    if (!text && !thinking) return [note("No text to check.")];
    const verdictOn = (part) => this.#checks[part].verdict(this.answer[part], () => this.check());
    const lines = text ? verdictOn("text") : [];
    if (thinking) lines.push(note("In its thinking:"), ...verdictOn("thinking"));
    const checked = this.#checks[text ? "text" : "thinking"].found?.version;
    if (version && checked && version !== checked) {
      lines.push(note("The blocklist has changed since this was written."));
    }
    return lines;
  }

  #ending() {
    const { state, problem, tokens, reason, guard, method } = this.answer;
    if (isOpen(this.answer)) return "";
    if (state !== "done") return problem ?? "Stopped.";
    const missed = this.earlier.filter((turn) => !answerOf(turn, method)?.text).length;
    const facts = [
      tokens && counted(tokens, "token"),
      guard?.action === "withheld" ? "withheld by the guard" : (REASONS[reason] ?? reason),
      guard?.rounds && counted(guard.rounds, "rewrite"),
      missed && `${counted(missed, "unanswered turn")} left out of its history`,
    ];
    return facts.filter(Boolean).join(" · ");
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

const note = (words) => element("p", { className: "note" }, words);
