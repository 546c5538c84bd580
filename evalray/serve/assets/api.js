// Calls to the server. Every failure becomes an ApiError whose message can be shown as it is.

import { load, save } from "./storage.js";

const PATIENCE_SECONDS = 20;
const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const CUT = "The connection ended before the reply did.";
const UNREADABLE = "The server's answer could not be read.";
// The server's own sentences are for programs, and speak of headers.
const KEY_PROBLEMS = new Map([
  ["missing_api_key", "This server needs a key. Enter it at the top of the page."],
  ["invalid_api_key", "The server does not accept this key. Check it and enter it again."],
]);

let key = load("key", "");
let onRefusal = () => {};

export class ApiError extends Error {
  /** `status` is null where the server gave no verdict, so the request may have had its effect. */
  constructor(message, status = null, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const hasKey = () => key !== "";

export function useKey(entered) {
  key = entered;
  save("key", key);
}

/** A server can be restarted with another key at any time. */
export function whenKeyIsRefused(listener) {
  onRefusal = listener;
}

/** One JSON answer, within `seconds`. */
export async function call(method, path, body, seconds = PATIENCE_SECONDS) {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), seconds * 1000);
  try {
    return await (await send(method, path, body, limit.signal)).json();
  } catch (error) {
    if (!limit.signal.aborted) throw explained(error);
    throw new ApiError(`The server gave no answer in ${seconds} seconds.`);
  } finally {
    clearTimeout(timer);
  }
}

/** The events of a streamed reply. It has no time limit, since a review can take minutes. */
export async function* stream(path, body, signal) {
  try {
    for await (const line of lines(await send("POST", path, body, signal))) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  } catch (error) {
    throw explained(error);
  }
  throw new ApiError(CUT);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

async function send(method, path, body, signal) {
  // No server has such a key, and fetch would fail as it does when the server is down.
  if (/[^!-~]/.test(key)) throw new ApiError(KEY_PROBLEMS.get("invalid_api_key"), 401);
  const [sentKey, headers] = [key, { "Content-Type": "application/json" }];
  if (key) headers.Authorization = `Bearer ${key}`;
  // The browser's cache is on disk, and some answers hold protected text.
  const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(`v1/${path}`, options).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  const problem = (await response.json().catch(() => null))?.error;
  if (!problem?.message) throw new ApiError(`The server answered with status ${response.status}.`);
  const message = KEY_PROBLEMS.get(problem.code) ?? problem.message;
  const error = new ApiError(message, response.status, problem.code);
  if (response.status === 401 && sentKey === key) onRefusal(error);
  throw error;
}

function explained(error) {
  if (error instanceof ApiError) return error;
  return new ApiError(error instanceof SyntaxError ? UNREADABLE : CUT);
}
