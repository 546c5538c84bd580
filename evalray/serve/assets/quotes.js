// Asks the server which protected documents a text quotes, and words the verdict.

import { ApiError, call } from "./api.js";
import { counted, documentName, element } from "./dom.js";

// Any text shares fewer words with some document, and naming it would point at the wrong one.
const WORTH_NAMING = 4;

/** The newest check of one text. It has `found`, or `problem`, or neither while under way. */
export class QuoteCheck {
  found = null;
  problem = null;
  isBusy = false;
  #text = "";
  #minWords = 0;
  #latest = 0;

  async run(text, minWords) {
    const attempt = ++this.#latest;
    this.isBusy = true;
    const outcome = await find(text, minWords).then(
      (found) => ({ found, problem: null }),
      (error) => ({ found: null, problem: error.message }),
    );
    if (attempt !== this.#latest) return;
    Object.assign(this, outcome, { isBusy: false });
    [this.#text, this.#minWords] = [text, minWords];
  }

  get quotes() {
    return this.found?.quotes ?? [];
  }

  /** The documents that are quoted, in the order by which the verdict and the marks number them. */
  get sources() {
    return [...new Set(this.quotes.map((quote) => quote.document))];
  }

  /** Unmarked text must not pass for clean text, so only a check of all of it can clear it. */
  verdict(text, retry) {
    if (this.isBusy) return [line("note", "Checking…")];
    if (!this.found || text !== this.#text) {
      const button = element("button", { onclick: retry }, "Check again");
      return [line("bad", `Not checked. ${this.problem ?? ""} `, button)];
    }
    const { longest_quote, near_quote, near_document, warnings } = this.found;
    const lines = this.quotes.length ? this.#quoted() : [this.#unquoted()];
    if (near_quote > longest_quote && near_quote >= this.#minWords) {
      lines.push(line("bad", "Near-verbatim: ", ...wordsFrom(near_quote, near_document)));
    }
    return [...lines, ...warnings.map((warning) => line("bad", warning))];
  }

  #quoted() {
    const { sources } = this;
    return sources.map((source, index) => {
      const sizes = this.quotes.filter((one) => one.document === source).map((one) => one.words);
      const longest = sizes.reduce((a, b) => Math.max(a, b));
      const number = sources.length > 1 ? `[${index + 1}] ` : "";
      const others = sizes.length > 1 ? `, the longest of ${counted(sizes.length, "quote")}` : "";
      return line("bad", `${number}Quotes `, ...wordsFrom(longest, source), others);
    });
  }

  #unquoted() {
    const { longest_quote: words, document: source } = this.found;
    const longest = words >= WORTH_NAMING ? [" Longest match: ", ...wordsFrom(words, source)] : [];
    return line("note", `No quote of ${counted(this.#minWords, "word")} or more.`, ...longest);
  }
}

async function find(text, minWords) {
  if (!Number.isInteger(minWords) || minWords < 1) {
    throw new ApiError("The shortest quote must be a whole number of words, 1 or more.");
  }
  const found = await call("POST", "check", { text, min_words: minWords });
  if (!Array.isArray(found?.quotes)) throw new ApiError("The server's answer was not a check.");
  return found;
}

const line = (className, ...parts) => element("p", { className }, ...parts);

const wordsFrom = (words, source) => [`${counted(words, "word")} from `, documentName(source)];
