// A conversation is a list of turns, as plain data. Each turn has one answer for each method.

import { stream } from "./api.js";

export const UNPROTECTED = "none";

/** `asked` has the prompt and the settings, among them the one seed that all answers share. */
export function newTurn(asked, methods) {
  // The state goes from queued through writing to done, stopped or failed.
  const answers = methods.map((method) => ({ method, state: "queued", text: "", thinking: "" }));
  return { ...asked, answers };
}

export const isOpen = (answer) => answer.state === "queued" || answer.state === "writing";

export const answerOf = (turn, method) => turn.answers.find((one) => one.method === method);

/** The turns that lead up to `turn`. A text to continue stands alone. */
export function turnsBefore(turns, turn) {
  const chat = turns.slice(0, turns.indexOf(turn)).filter(({ mode }) => mode === "chat");
  return turn.mode === "chat" ? chat : [];
}

/** A method sees only its own answers, and no turn in which it gave none. */
export function historyOf(earlier, method) {
  return earlier.flatMap((turn) => {
    const text = answerOf(turn, method)?.text;
    return text ? [message("user", turn.prompt), message("assistant", text)] : [];
  });
}

/** Fills in `answer` as the reply arrives. It never throws: a failure is kept in the answer. */
export async function write(answer, turn, earlier, signal, onChange) {
  answer.state = "writing";
  onChange();
  try {
    for await (const event of stream(...request(answer.method, turn, earlier), signal)) {
      take(answer, event);
      onChange();
    }
    answer.state = "done";
  } catch (error) {
    answer.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) answer.problem = error.message;
  }
}

function request(model, { mode, prompt, system, tokens, temperature, seed }, earlier) {
  const streamed = { stream: true, stream_options: { include_usage: true } };
  const body = { model, max_tokens: tokens, temperature, seed, ...streamed };
  if (mode !== "chat") return ["completions", { ...body, prompt }];
  const opening = system ? [message("system", system)] : [];
  const messages = [...opening, ...historyOf(earlier, model), message("user", prompt)];
  return ["chat/completions", { ...body, messages }];
}

function take(answer, { choices, usage, system_fingerprint }) {
  answer.version ??= system_fingerprint;
  if (usage) answer.tokens = usage.completion_tokens;
  for (const choice of choices ?? []) {
    const piece = choice.delta ?? choice;
    answer.text += piece.content ?? piece.text ?? piece.refusal ?? "";
    answer.thinking += piece.reasoning_content ?? "";
    answer.reason ??= choice.finish_reason;
    answer.guard ??= choice.guard;
  }
}

const message = (role, content) => ({ role, content });
