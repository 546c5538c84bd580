"""`evalray selfcheck`: check each answer's sentences against its samples, under each scorer."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray.data import Row
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.methods import Message
from evalray.models.backends import ModelSpec
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.reading import no_rows
from evalray.suites.selfcheck.checker import Checker
from evalray.suites.selfcheck.reading import read_passages
from evalray.suites.selfcheck.schema import ROW, SAMPLE, sentence_id
from evalray.suites.selfcheck.scorers import Scores, parse_scorer, require_spacy
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, SelfcheckSettings
from evalray.suites.selfcheck.stage import (
    PendingRow,
    SelfcheckStage,
    Writer,
    planned_sentences,
    sentence_rows,
)
from evalray.suites.settings import READING, READING_RULE
from evalray.suites.stages import ROWS_TO_TRY, check_room, count_tokens

logger = logging.getLogger(__name__)

_PROXY = "score the text with a local model, as in --scorer probability:model=NAME"
# Roughly how many answers and samples a model gets through in a minute: on CPUs, behind a server
# and on a GPU. N-grams alone need no model.
_ON_CPUS, _ON_A_SERVER, _ON_A_GPU, _WITHOUT_A_MODEL = 48, 128, 1024, 8192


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
        if self.input["most_samples"] < 2 and not all(
            s.per_sentence for s in self._scorers.values()
        ):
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
        self.input["scorers"] = {
            group: {
                "meaning": scorer.meaning,
                "range": scorer.range,
                "midpoint": scorer.midpoint,
                "per_sentence": scorer.per_sentence,
                "needs_samples": scorer.needs_samples,
            }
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
        return [SelfcheckStage(self._checker, self._writer, self.settings.seed)]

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
        self._writer: Writer | None = None
        if not self._lacking:
            if settings.model:
                self.input["unused_model"] = settings.model
                logger.warning("The data has all that the scorers need, so -m is not used.")
            return {}
        spec = ModelSpec.find(settings)
        self._prompter = spec.prompter()
        style = self._prompter.choose_style(settings.prompt_style)
        self._writer = Writer(spec, settings, style, self._needs_tokens)
        example = self._prompter.build(Message("Hello.", settings.system_prompt), style)
        self._check_room(self._writer)
        self.model_revision = spec.revision
        self.input |= {"prompt_style": style, "system_folded": example.system_folded}
        return {"model": spec.revision, "prompt_template": digest(example.text, example.ids)}

    def _check_room(self, writer: Writer) -> None:
        check_room(
            writer.spec,
            [row for row in self._first_rows if row["prompt"]],
            lambda row: writer.requests(row, self._prompter)[0],
            "Lower --max-tokens, or use a model with a longer context.",
        )
