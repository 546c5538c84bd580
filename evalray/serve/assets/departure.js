// How an answer compares with the unprotected one, and whether its method is the cause.

import { UNPROTECTED, answerOf, historyOf } from "./conversation.js";
import { counted } from "./dom.js";

const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });
const CHANCE =
  "The method is not the cause of this wording: the model does not always repeat itself exactly.";

/** A sentence for the card and, only where the method has had an effect, the offset `at`. */
export function compare(answer, turn, earlier) {
  const baseline = answerOf(turn, UNPROTECTED);
  const isUntouched = (one) =>
    one.state === "done" && [...earlier, turn].every((past) => isLeftAlone(past, one.method));
  const untouched = turn.answers.filter(isUntouched);
  const varies = untouched.some((one) => !isSame(one, untouched[0]));

  const isComparable = ["none", "changed"].includes(answer.guard?.action);
  if (answer === baseline || answer.state !== "done" || !isComparable) return {};
  if (baseline?.state !== "done") return varies && isUntouched(answer) ? { sentence: CHANCE } : {};
  if (isSame(answer, baseline)) return { sentence: "Same as the unprotected answer." };
  if (isUntouched(answer) && isUntouched(baseline)) return { sentence: CHANCE };

  const hasActed = (past) => ["changed", "withheld"].includes(actionIn(past, answer.method));
  const [own, other] = [answer, baseline].map(({ method }) => historyOf(earlier, method));
  const hasOwnHistory = JSON.stringify(own) !== JSON.stringify(other);
  if (!hasActed(turn) && !(hasOwnHistory && earlier.some(hasActed))) {
    return { sentence: hasOwnHistory ? "Not compared, since its history differs." : CHANCE };
  }
  const { at, words } = departure(answer.text, baseline.text);
  const place = words ? `after ${counted(words, "word")}` : "at the start";
  const cause = hasActed(turn) ? " Its history differs too." : " The method changed its history.";
  const history = hasOwnHistory ? cause : "";
  const doubt = varies ? " The model also varied by itself here, so the place may be chance." : "";
  return { at, sentence: `Departs from the unprotected answer ${place}.${history}${doubt}` };
}

/** The offset in code points of the first word that differs, and the number of words before it. */
function departure(text, other) {
  const theirs = [...WORDS.segment(other.trim())];
  const own = text.trimStart();
  let [at, words] = [text.length - own.length, 0];
  for (const [index, { segment, isWordLike }] of [...WORDS.segment(own)].entries()) {
    if (segment !== theirs[index]?.segment) break;
    at += [...segment].length;
    if (isWordLike) words += 1;
  }
  return { at, words };
}

const actionIn = (turn, method) => answerOf(turn, method)?.guard?.action;

const isLeftAlone = (turn, method) => actionIn(turn, method) === "none";

const isSame = (one, other) => one.text.trim() === other.text.trim();
