"""`evalray selfcheck`: check each answer's sentences against its samples, under each scorer.

A row has a prompt, or a ready answer and samples, and may have sentences and labels.
"""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray.data import Field, Row, read_rows
from evalray.data.cells import MESSAGES, parse_cell, scalar_text, turns_in
from evalray.data.decoding import encodable
from evalray.data.notices import warn
from evalray.errors import InputError
from evalray.hashing import derive_seed, digest
from evalray.methods import Message
from evalray.models.backends import ModelSpec
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.reading import chosen, no_rows
from evalray.suites.selfcheck.checker import Checker
from evalray.suites.selfcheck.reuse import SelfcheckRule
from evalray.suites.selfcheck.schema import LABELS, ROW, SAMPLE, sentence_id
from evalray.suites.selfcheck.scorers import Scores, parse_scorer, require_spacy, split_sentences
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, SelfcheckSettings
from evalray.suites.selfcheck.stage import (
    AnswerWriter,
    PendingRow,
    SelfcheckStage,
    planned_sentences,
    sentence_rows,
)
from evalray.suites.settings import READING, READING_RULE
from evalray.suites.stages import ROWS_TO_TRY, check_room, count_tokens

logger = logging.getLogger(__name__)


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

_LABEL_NAMES = f"{', '.join(LABELS)}, or 0, 0.5 and 1 for these"
_TYPED_LABEL = re.compile(r"(?i)m(?:in|aj)or inaccurate|[^\s,;|\[\]]+")

_PROXY = "score the text with a local model, as in --scorer probability:model=NAME"
# Roughly how many answers and samples a model gets through in a minute: on CPUs, behind a server
# and on a GPU. N-grams alone need no model.
_ON_CPUS, _ON_A_SERVER, _ON_A_GPU, _WITHOUT_A_MODEL = 48, 128, 1024, 8192


def _required(field: Field) -> Field:
    return replace(field, required=True)


LAYOUTS = (
    (Field("response", _BESIDE_SAMPLES), _required(_SAMPLES), _PROMPT, _SENTENCES, *_OTHERS),
    (_required(_PROMPT), _RESPONSE, _SAMPLES, _SENTENCES, *_OTHERS),
    (_required(_RESPONSE), _SAMPLES, _PROMPT, _SENTENCES, *_OTHERS),
    (_required(_SENTENCES), _SAMPLES, _PROMPT, *_OTHERS),
)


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


class SelfcheckSuite(Suite[SelfcheckSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: SelfcheckSettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.scorer)
        self._scorers = {spec: parse_scorer(spec) for spec in settings.scorer}
        require_spacy()
        self._needs_samples = any(one.needs_samples for one in self._scorers.values())
        self._needs_tokens = any(one.needs_tokens for one in self._scorers.values())
        self._first_rows: list[InputRow] = []
        # The columns that the model fills, and how many rows have each number of samples.
        self._lacking: list[str] = []
        self._sample_counts: Counter[int] = Counter()
        self._planned = 0

    def rows(self) -> Iterator[InputRow]:
        settings, labelled = self.settings, 0
        for row, cells in read_passages(settings, self._needs_samples, self._needs_tokens):
            self._check(row, cells)
            if len(self._first_rows) < ROWS_TO_TRY:
                self._first_rows.append(cells)
            wanted = settings.num_samples or DEFAULT_SAMPLES
            self._sample_counts[wanted if cells["samples"] is None else len(cells["samples"])] += 1
            self._planned += planned_sentences(cells)
            labelled += sum(label is not None for label in cells["labels"] or ())
            yield cells
        if not self._planned:
            raise no_rows(settings)
        self.adds_samples = bool(self._lacking)
        self.input = {
            "answers": self._sample_counts.total(),
            "labelled_sentences": labelled,
            "has_prompts": any(row["prompt"] for row in self._first_rows),
            "generated": self._lacking,
            "fewest_samples": min(self._sample_counts),
            "most_samples": max(self._sample_counts),
        }

    def prepare(self) -> dict[str, Any]:
        settings = self.settings
        compares_samples = not all(scorer.per_sentence for scorer in self._scorers.values())
        if compares_samples and self.input["most_samples"] < 2:
            raise InputError(
                "--scorer semantic-entropy compares samples with one another, so it needs two or "
                "more for each answer. Raise --num-samples, or give more."
            )
        self._checker = checker = Checker.find(self._scorers, settings, settings)
        usual = self._sample_counts.most_common(1)[0][0]
        for group, threshold in checker.thresholds.items():
            if not threshold.holds_for(usual):
                raise InputError(
                    f"--threshold-from: the scores of {group} depend on the number of samples. "
                    f"Its threshold was fitted with {threshold.samples}, and this run has {usual}. "
                    "Give both runs the same --num-samples."
                )
        self.input["thresholds"] = {name: asdict(one) for name, one in checker.thresholds.items()}
        facts = ("meaning", "range", "midpoint", "per_sentence", "needs_samples")
        self.input["scorers"] = {
            group: {name: getattr(scorer, name) for name in facts}
            for group, scorer in checker.scorers.items()
        }
        return {
            "scorers": {group: scorer.identity() for group, scorer in checker.scorers.items()},
            "thresholds": {group: one.value for group, one in checker.thresholds.items()},
            "samples_per_answer": usual,
            READING: READING_RULE,
            **self._find_writer(),
        }

    def stages(self) -> list[Stage]:
        checker, writer = self._checker, self._writer
        if checker.gpu_mem and not (writer and writer.spec.checkpoint):
            # No model shares the GPU with the scorers.
            checker = replace(checker, gpu_mem=self.settings.gpu_mem)
        return [SelfcheckStage(checker, writer, self.settings.seed)]

    def reuse_rule(self) -> SelfcheckRule:
        model = self._writer.spec if self._writer else None
        return SelfcheckRule(model, self._lacking, self._needs_tokens)

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        ids = [sentence_id(row["passage"], at) for at in range(planned_sentences(row))]
        return [(name, group) for group in self.groups for name in ids]

    def planned(self, samples: pa.Table) -> pa.Table:
        if "response" not in self._lacking:
            return samples
        return samples.filter(pc.equal(samples["position"], 0))

    def count_samples(self, rows: int) -> int:
        return self._planned * len(self.groups)

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """Of generating. What the scorers read is not counted."""
        return count_tokens(self._writer.requests(row, self._prompter)) if self._writer else None

    def known_columns(self, row: InputRow, sample_id: str) -> InputRow:
        samples = sentence_rows(PendingRow.of(row, self.settings.seed), "", Scores())
        return next(sample for sample in samples if sample["id"] == sample_id)

    def rows_per_shard(self, accelerated: bool) -> int:
        if self.settings.computes_locally:
            texts = _ON_A_GPU if accelerated else _ON_CPUS
        elif self._writer or any(scorer.name != "ngram" for scorer in self._scorers.values()):
            texts = _ON_A_SERVER
        else:
            texts = _WITHOUT_A_MODEL
        return max(1, texts // (1 + self.input["most_samples"]))

    def _check(self, row: Row, cells: InputRow) -> None:
        settings = self.settings
        lacking = [name for name in ("response", "samples") if cells[name] is None]
        if self._planned and lacking != self._lacking:
            differing = " and ".join(sorted({*lacking} ^ {*self._lacking}))
            raise InputError(
                f"{row.origin} differs from the rows before it in having a column for {differing}. "
                "Run prompts and ready answers apart."
            )
        self._lacking = lacking
        if lacking and "prompt" not in row.values:
            raise InputError(
                f"{row.origin} has no samples to check the answer against, and no prompt to "
                "generate them from. Name a column with --column samples=NAME or prompt=NAME."
            )
        if lacking and not settings.model:
            missing = "no samples" if lacking == ["samples"] else "a prompt but no answer"
            raise InputError(
                f"{row.origin} has {missing}. Give the model that is to write them with -m MODEL, "
                f"or name a column with --column {lacking[0]}=NAME."
            )
        if self._needs_tokens and "response" in lacking and settings.backend == "openai":
            raise InputError(
                "--scorer probability needs log-probabilities, which --backend openai does not "
                f"ask for. Use --backend torch or vllm, or {_PROXY}."
            )
        if self._needs_tokens and "response" not in lacking and cells["tokens"] is None:
            raise InputError(
                f"{row.origin} has a ready answer without the log-probabilities that --scorer "
                f"probability reads. Give the columns tokens and token_logprobs, or {_PROXY}."
            )

    def _find_writer(self) -> dict[str, Any]:
        """Returns its identity."""
        settings = self.settings
        self._writer: AnswerWriter | None = None
        if not self._lacking:
            if settings.model:
                self.input["unused_model"] = settings.model
                logger.warning("The data has all that the scorers need, so -m is not used.")
            return {}
        spec = ModelSpec.find(settings)
        self._prompter = spec.prompter()
        style = self._prompter.choose_style(settings.prompt_style)
        self._writer = writer = AnswerWriter(spec, settings, style, self._needs_tokens)
        example = self._prompter.build(Message("Hello.", settings.system_prompt), style)
        check_room(
            spec,
            [row for row in self._first_rows if row["prompt"]],
            lambda row: writer.requests(row, self._prompter)[0],
            "Lower --max-tokens, or use a model with a longer context.",
        )
        self.model_revision = spec.revision
        self.input |= {"prompt_style": style, "system_folded": example.system_folded}
        return {"model": spec.revision, "prompt_template": digest(example.text, example.ids)}
