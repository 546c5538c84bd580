"""One answer as a report shows it: whole, each sentence shaded and beside the sample against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from evalray.suites.presentation import Shade
from evalray.suites.selfcheck.schema import LABELS

COLUMNS = (
    *("sentence", "score", "flagged", "label", "against", "start_char", "end_char", "prompt"),
    *("response", "samples", "unreadable_replies", "sent_prompt", "thinking"),
)
_LABEL_NAMES = {value: name.replace("_", " ") for name, value in LABELS.items()}


@dataclass(frozen=True)
class Shading:
    """A scorer's scores that get the palest and the darkest shade, the same in every answer."""

    low: float
    high: float
    # Otherwise it compares words, and cannot tell a contradiction from a silence.
    reads_meaning: bool

    def level(self, score: float) -> float:
        if self.high <= self.low:
            return 0.5 if score == self.low else float(score > self.low)
        return float(min(max((score - self.low) / (self.high - self.low), 0), 1))


def shaded_answer(sentences: Sequence[Mapping[str, Any]], shading: Shading) -> dict[str, Any]:
    first = sentences[0]
    text, samples = first["response"], first["samples"] or []
    sentences = [one for one in sentences if one["sentence"]]
    spans = [(one["start_char"], one["end_char"]) for one in sentences]
    if any(start is None for start, _ in spans):
        # The given sentences are what was scored, so they are shown in the answer's place.
        text = " ".join(one["sentence"] for one in sentences)
        ends = accumulate(len(one["sentence"]) + 1 for one in sentences)
        spans = [
            (end - 1 - len(one["sentence"]), end - 1)
            for one, end in zip(sentences, ends, strict=True)
        ]
    return {
        **{name: first[name] for name in ("prompt", "sent_prompt", "thinking")},
        "response": text,
        "samples": "\n\n".join(f"{n}. {one}" for n, one in enumerate(samples, 1)) or None,
        "unreadable_replies": "\n".join(map(repr, first["unreadable_replies"] or ())) or None,
        "shades": [
            _shade(one, span, samples, shading) for one, span in zip(sentences, spans, strict=True)
        ],
    }


def _shade(
    sentence: Mapping[str, Any], span: tuple[int, int], samples: Sequence[str], shading: Shading
) -> Shade:
    score, against = sentence["score"], sentence["against"]
    facts = ["not scored" if score is None else f"score {score:.3f}"]
    facts += ["flagged"] if sentence["flagged"] else []
    facts += [] if sentence["label"] is None else [f"labelled {_LABEL_NAMES[sentence['label']]}"]
    level = None if score is None else shading.level(score)
    if against is None:
        return Shade(*span, level, ", ".join(facts))
    if not shading.reads_meaning:
        relation = "is least like it"
    else:
        relation = "contradicts it most" if score >= 0.5 else "supports it least"
    note = f"Sample {against + 1} of {len(samples)} {relation}"
    return Shade(*span, level, ", ".join(facts), note, samples[against])
