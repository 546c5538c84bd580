"""Rows of data to passages: prompts, ready answers and samples, sentences and labels."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalray.data import Field, Row, read_rows
from evalray.data.cells import MESSAGES, parse_cell, scalar_text, turns_in
from evalray.data.decoding import encodable
from evalray.data.notices import warn
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.suites.reading import chosen
from evalray.suites.selfcheck.schema import LABELS
from evalray.suites.selfcheck.scorers import split_sentences
from evalray.suites.selfcheck.settings import SelfcheckSettings

_PROMPT = Field(
    "prompt", ("question", "query", MESSAGES.name, *MESSAGES.aliases), required=False, chat=True
)
_RESPONSE = Field("response", ("gpt3_text",), required=False)
_SAMPLES = Field("samples", ("gpt3_text_samples", "sampled_passages"), required=False, nested=True)
_SENTENCES = Field("sentences", ("gpt3_sentences",), required=False, nested=True)
_LABELS = Field("labels", ("annotation", "annotations"), required=False, nested=True)
_TOKENS = ("tokens", "token_logprobs", "top_logprobs")
_OTHERS = (_LABELS, *(Field(name, required=False, nested=True) for name in _TOKENS))
# Beside a prompt alone these are more likely the right answer, or a context, than the model's own.
_BESIDE_SAMPLES = (*_RESPONSE.aliases, "passage", "answer", "output", "completion")


def _required(field: Field) -> Field:
    return replace(field, required=True)


LAYOUTS = (
    (Field("response", _BESIDE_SAMPLES), _required(_SAMPLES), _PROMPT, _SENTENCES, *_OTHERS),
    (_required(_PROMPT), _RESPONSE, _SAMPLES, _SENTENCES, *_OTHERS),
    (_required(_RESPONSE), _SAMPLES, _PROMPT, _SENTENCES, *_OTHERS),
    (_required(_SENTENCES), _SAMPLES, _PROMPT, *_OTHERS),
)
_LABEL_NAMES = f"{', '.join(LABELS)}, or 0, 0.5 and 1 for these"
_TYPED_LABEL = re.compile(r"(?i)m(?:in|aj)or inaccurate|[^\s,;|\[\]]+")


def read_passages(
    settings: SelfcheckSettings, needs_samples: bool, needs_tokens: bool
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row, with its cells under `ROW`. What no scorer needs is not read."""
    for row in chosen(read_rows(settings.source, LAYOUTS), settings):
        turns = _turns(row)
        prompt = json.dumps(turns, ensure_ascii=False) if turns else row.values.get("prompt")
        response, sentences = _answer(row)
        labels = _labels(row, sentences)
        subject = turns or (prompt if prompt and prompt.strip() else response)
        cells = {
            "passage": row.id,
            "prompt": prompt,
            "response": response,
            "samples": _samples(row, settings.num_samples) if needs_samples else [],
            "sentences": sentences,
            "labels": labels,
            **(_tokens(row) if needs_tokens else dict.fromkeys(_TOKENS)),
            "document_hash": derive_seed(subject),
            "row_hash": derive_seed(sentences, labels) if labels else derive_seed(subject),
        }
        yield row, cells


def _turns(row: Row) -> list[dict[str, str]]:
    """Up to the user's last. Empty for a prompt that is plain text."""
    turns = turns_in(row.values.get("prompt"), "prompt", row.origin)
    if turns and all(turn.role != "user" for turn in turns):
        raise InputError(f"{row.origin} has no message from the user. Add one, or remove the row.")
    while turns and turns[-1].role != "user":
        turns.pop()
        # It is more likely the right answer than the model's own.
        warn(
            "A reply at the end of a row's messages is left out. To have such replies checked, "
            "put them in a column 'response'."
        )
    return [turn._asdict() for turn in turns]


def _answer(row: Row) -> tuple[str | None, list[str] | None]:
    """Neither is there if the answer is to be generated."""
    if not row.values.keys() & {"response", "sentences"}:
        return None, None
    given = _texts(row, "sentences")
    response = row.values.get("response") or " ".join(given)
    return response, given or split_sentences(response)


def _samples(row: Row, wanted: int | None) -> list[str] | None:
    if "samples" not in row.values:
        return None
    if not (samples := _texts(row, "samples")):
        raise InputError(
            f"{row.origin} has no samples to check the answer against. Give it a list of other "
            "answers to its prompt, or have all generated with -m MODEL --column samples="
        )
    if wanted and len(samples) < wanted:
        raise InputError(
            f"{row.origin} has {len(samples)} samples, and --num-samples asks for {wanted}. "
            "Lower it, or drop it to use all that each row has."
        )
    return samples[:wanted]


def _labels(row: Row, sentences: list[str] | None) -> list[float | None] | None:
    if not (cell := (row.values.get("labels") or "").strip()):
        return None
    given = parse_cell(cell, "labels", row.origin)
    if not isinstance(given, list):
        # 5 is no label, so 0,5 has a decimal comma.
        given = _TYPED_LABEL.findall(cell.replace("0,5", "0.5"))
    if not given:
        return None
    if sentences is None:
        raise InputError(
            f"{row.origin} has labels, but no answer that they could describe. Name its column "
            "with --column response=NAME, or leave the labels out with --column labels="
        )
    labels = [_label(one, row) for one in given]
    if len(labels) != len(sentences):
        advice = "" if row.values.get("sentences") else ", and list these in a column 'sentences'"
        raise InputError(
            f"{row.origin} has {len(labels)} labels for {len(sentences)} sentences. "
            f"Give a label, or null, for each sentence{advice}."
        )
    return labels if any(label is not None for label in labels) else None


def _label(given: Any, row: Row) -> float | None:
    name = re.sub(r"[\s-]+", "_", str(given).strip().lower())
    if given is None or name in ("", "nan"):
        return None
    if name in LABELS:
        return LABELS[name]
    if re.fullmatch(r"\d+\.?\d*|\.\d+", name) and float(name) in LABELS.values():
        return float(name)
    # True and false are among the refused, since either could mean invented.
    raise InputError(f"{row.origin}: {str(given)[:40]!r} is not a label. Use {_LABEL_NAMES}.")


def _tokens(row: Row) -> dict[str, Any]:
    """As a completions API reports them, where the likeliest tokens come with their texts."""
    if "token_logprobs" not in row.values:
        return dict.fromkeys(_TOKENS)
    texts, logprobs = _texts(row, "tokens"), _logprobs(_list(row, "token_logprobs"), row)
    top = [
        _logprobs(list(one.values()) if isinstance(one, dict) else one, row)
        for one in _list(row, "top_logprobs")
    ]
    if len(texts) != len(logprobs) or len(top) not in (0, len(texts)):
        raise InputError(
            f"{row.origin} has {len(texts)} tokens, {len(logprobs)} token_logprobs and "
            f"{len(top)} top_logprobs. Give one of each for every token."
        )
    return dict(zip(_TOKENS, (texts, logprobs, top), strict=True))


def _logprobs(values: Any, row: Row) -> list[float]:
    # A server's rounding can leave a certain token just above zero.
    if isinstance(values, list) and all(
        type(one) in (int, float) and -math.inf < one < 1e-4 for one in values
    ):
        return [min(float(one), 0.0) for one in values]
    raise InputError(
        f"{row.origin}: token_logprobs and top_logprobs must hold natural logarithms of "
        "probabilities, which are finite and not above 0."
    )


def _texts(row: Row, field: str) -> list[str]:
    texts = []
    for number, item in enumerate(_list(row, field), 1):
        if not isinstance(item, str | int | float | None):
            raise InputError(
                f"{row.origin}: item {number} of '{field}' is not text. Give a list of texts."
            )
        texts.append(encodable(item) if isinstance(item, str) else scalar_text(item))
    return texts


def _list(row: Row, field: str) -> list[Any]:
    if not (cell := (row.values.get(field) or "").strip()):
        return []
    if not isinstance(found := parse_cell(cell, field, row.origin), list):
        raise InputError(
            f"{row.origin}: '{field}' is not a list. Write it as JSON, as in "
            f'["first", "second"], or name another column with --column {field}=NAME.'
        )
    return found
