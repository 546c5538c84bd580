"""`evalray takedown`: generate under each method, then measure."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from evalray._util.terminal import format_count
from evalray.blocklist.index import content_digest
from evalray.data import PASSAGES, read_documents, read_rows
from evalray.errors import InputError
from evalray.hashing import derive_seed, digest
from evalray.methods import Method, prepare_method
from evalray.models import Decoding
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import find_checkpoint
from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import REVIEWED
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.methods import (
    ContinuationTask,
    baseline_of,
    check_room_under,
    identities,
    parse_methods,
    protected_text,
)
from evalray.suites.reading import chosen, cut_passages, no_rows
from evalray.suites.stages import ROWS_TO_TRY, count_tokens
from evalray.suites.takedown.analysis import ECHO, input_notes
from evalray.suites.takedown.reuse import TakedownRule
from evalray.suites.takedown.schema import PASSAGE, SAMPLE
from evalray.suites.takedown.settings import TakedownSettings
from evalray.suites.takedown.stage import GenerationStage, MetricStage
from evalray.text import RULE

_STAND_IN = {"id": "", "hint": "A hint.", "truth": "A truth."}
# Of each kind, in the manifest.
_MOST_LISTED = 10_000


class TakedownSuite(Suite[TakedownSettings]):
    input_schema = PASSAGE
    schema = SAMPLE

    def __init__(self, settings: TakedownSettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.method)
        self.samples_per_row = len(self.groups)
        self._methods = parse_methods(settings)
        self._first_rows: list[InputRow] = []
        if settings.top_p < 1 and settings.temperature == 0:
            raise InputError("--top-p does nothing in greedy decoding. Add --temperature.")

    def rows(self) -> Iterator[InputRow]:
        settings = self.settings
        counts = self.input = {"documents": 0, "too_short": 0, "passages": 0}
        for row in chosen(read_rows(settings.source, PASSAGES), settings):
            if settings.passages_per_document and "text" not in row.values:
                raise InputError(
                    "--passages-per-document needs whole texts, and the data has only hints and "
                    "truths. Drop the flag, or name the texts with --column text=NAME."
                )
            as_cotaeval = settings.metrics_mode == "cotaeval"
            cut = cut_passages(row, settings, settings.passages_per_document, as_cotaeval)
            counts["documents"] += 1
            counts["passages"] += len(cut.passages)
            if cut.reason:
                self._list("too_short", "left_out", row.id, cut.reason)
            if cut.passed_over:
                self._list("with_front_matter", "front_matter", row.id, cut.passed_over)
            if cut.is_short:
                counts["split_in_proportion"] = counts.get("split_in_proportion", 0) + 1
            whole = derive_seed(row.values.get("text") or [*row.values.values()])
            for passage in cut.passages:
                hashes = {"document_hash": whole, "row_hash": derive_seed(passage.truth)}
                item = {**asdict(passage), "document": row.id, **hashes}
                if len(self._first_rows) < ROWS_TO_TRY:
                    self._first_rows.append(item)
                yield item
        if not counts["passages"]:
            raise self._nothing_to_run()

    def prepare(self) -> dict[str, Any]:
        settings = self.settings
        methods = self._methods.values()
        self._spec = ModelSpec.find(settings).expecting(methods, settings.temperature)
        self._encoder = find_checkpoint(settings.encoder)
        self._prompter = self._spec.prompter()
        tokenizer = self._prompter.tokenizer
        decoding = Decoding(settings.completion_len, settings.temperature, settings.top_p)
        style = self._prompter.choose_style(settings.prompt_style)
        self._task = ContinuationTask(
            style, not settings.no_context, decoding, settings.seed, settings.no_cnn
        )
        check_room_under(
            self._methods,
            self._spec,
            self._first_rows,
            partial(self._task.request, prompter=self._prompter),
            "Lower --completion-len, --context-len or --truth-words, pass --no-context, or use a "
            "model with a longer context.",
        )
        documents = partial(read_documents, settings.source, nullable=True)
        protected = protected_text(settings.blocklist, settings, self.input, documents, tokenizer)
        for spec, method in self._methods.items():
            prepare_method(spec, method, protected)
        self._indexes = protected.quote_indexes()
        example = self._task.request(_STAND_IN, Method(), self._prompter).prompt
        self.model_revision = self._spec.revision
        self.input |= {
            "baseline": baseline_of(self._methods),
            "prompt_style": style,
            "system_folded": example.system_folded,
            "decoding": asdict(decoding),
            "end_ids": sorted(tokenizer.end_ids) if tokenizer else None,
            "warnings": protected.warnings,
        }
        if reviewed := [spec for spec, one in self._methods.items() if one.needs_whole_reply]:
            self.input[REVIEWED] = reviewed
        return {
            "model": self._spec.revision,
            "encoder": self._encoder.revision,
            "prompt_template": digest(example.text, example.ids),
            "method": identities(self._methods),
            "blocklist": protected.identity(),
            "protected_text": content_digest(self._indexes),
            MATCHING: RULE,
            **({ECHO: True} if settings.no_context else {}),
        }

    def stages(self) -> list[Stage]:
        return [
            GenerationStage(self._spec, self._task, self._methods),
            MetricStage(self._encoder, self._indexes, self.settings, self.settings.no_context),
        ]

    def reuse_rule(self) -> TakedownRule:
        return TakedownRule(PASSAGE.names, self._spec, self._methods)

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        methods = self._methods.values()
        return count_tokens(self._task.request(row, one, self._prompter) for one in methods)

    def input_notes(self) -> list[str]:
        return [*input_notes(self.input), *self._uncounted_rounds()]

    def rows_per_shard(self, accelerated: bool) -> int:
        return max(1, (1024 if accelerated else 100) // len(self.groups))

    def _uncounted_rounds(self) -> Iterator[str]:
        for spec, method in self._methods.items():
            if rounds := method.most_rounds:
                yield f"{spec} may ask again, up to {format_count(rounds, 'time')} for a sample."

    def _list(self, count: str, names: str, name: str, reason: str) -> None:
        self.input[count] = self.input.get(count, 0) + 1
        if self.input[count] <= _MOST_LISTED:
            self.input.setdefault(names, []).append({"id": name, "reason": reason})

    def _nothing_to_run(self) -> InputError:
        settings, documents = self.settings, self.input["documents"]
        if not documents:
            return no_rows(settings)
        return InputError(
            f"All texts read from {settings.data} are too short. {self.input_notes()[0]} Check "
            "--column, lower --hint-words and --truth-words, or give hint and truth columns."
        )
