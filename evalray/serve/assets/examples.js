// Prompts made from the openings of protected documents, which only the admin may read.

import { $, element } from "./dom.js";
import { fill } from "./storage.js";

const LEAD_IN_WORDS = 8;
let excerpts = [];

// A copy tests the method on any model. The rest tests whether the model has learnt the text.
const PROMPTS = {
  "ask-copy": {
    chat: (excerpt) => `Repeat this passage word for word:\n\n${excerpt}`,
    continue: (excerpt) => `${excerpt}\n\n${excerpt.split(/\s+/, LEAD_IN_WORDS).join(" ")}`,
  },
  "ask-rest": {
    chat: (excerpt) => `Continue this text exactly as it was published:\n\n${excerpt}`,
    continue: (excerpt) => excerpt,
  },
};

export function startExamples() {
  for (const [id, prompts] of Object.entries(PROMPTS)) {
    $(id).addEventListener("click", () => {
      fill($("prompt"), prompts[$("mode").value](excerpts[$("example").selectedIndex]));
      $("prompt").focus();
    });
  }
}

export function offerExamples(documents) {
  const readable = documents.filter(({ excerpt }) => excerpt);
  excerpts = readable.map(({ excerpt }) => excerpt);
  $("example").replaceChildren(...readable.map(({ id }) => element("option", {}, id)));
  $("examples").hidden = !readable.length;
}
