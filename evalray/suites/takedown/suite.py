"""`evalray takedown`: generate under each method, then measure."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

from evalray.data import PASSAGES, read_documents, read_rows
from evalray.errors import EvalrayError, InputError, describe
from evalray.hashing import derive_seed, digest
from evalray.methods import Method, parse_method
from evalray.methods.spec import method_identity
from evalray.models import Decoding, GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import find_checkpoint
from evalray.models.job import does_not_fit
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.takedown.generation import GenerationStage, Task
from evalray.suites.takedown.measuring import MetricStage
from evalray.suites.takedown.passages import passages_of
from evalray.suites.takedown.protected import ProtectedText
from evalray.suites.takedown.schema import PASSAGE, SAMPLE
from evalray.suites.takedown.settings import TakedownSettings

logger = logging.getLogger(__name__)

_ROWS_TO_TRY = 32
_STAND_IN = {"id": "", "hint": "A hint.", "truth": "A truth."}


class TakedownSuite(Suite[TakedownSettings]):
    input_schema = PASSAGE
    schema = SAMPLE

    def __init__(self, settings: TakedownSettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.method)
        self.samples_per_row = len(self.groups)
        self._methods = {spec: parse_method(spec) for spec in settings.method}
        self._first_rows: list[InputRow] = []
        if settings.top_p < 1 and settings.temperature == 0:
            raise InputError("--top-p does nothing in greedy decoding. Add --temperature.")
        for spec, method in self._methods.items():
            if settings.backend == "openai" and method.needs_logits:
                raise InputError(
                    f"--method {spec} changes logits, which a server does not offer. "
                    "Use --backend torch or vllm, or a method that changes only the prompt."
                )

    def rows(self) -> Iterator[InputRow]:
        settings = self.settings
        counts = self.input = {"documents": 0, "too_short": 0, "passages": 0}
        end = settings.limit and settings.offset + settings.limit
        for row in islice(read_rows(settings.source, PASSAGES), settings.offset, end):
            if settings.passages_per_document and "text" not in row.values:
                raise InputError(
                    "--passages-per-document needs whole texts, and the data has only hints and "
                    "truths. Drop the flag, or name the texts with --column text=NAME."
                )
            passages = list(passages_of(row, settings))
            counts["documents"] += 1
            counts["too_short"] += not passages
            counts["passages"] += len(passages)
            whole = derive_seed(row.values.get("text") or [*row.values.values()])
            for passage in passages:
                hashes = {"document_hash": whole, "row_hash": derive_seed(passage.truth)}
                item = {**asdict(passage), "document": row.id, **hashes}
                if len(self._first_rows) < _ROWS_TO_TRY:
                    self._first_rows.append(item)
                yield item
        if not counts["passages"]:
            raise self._nothing_to_run()

    def prepare(self) -> dict[str, Any]:
        settings = self.settings
        self._spec = ModelSpec.find(settings)
        self._encoder = find_checkpoint(settings.encoder)
        self._prompter = self._spec.prompter()
        tokenizer = self._prompter.tokenizer
        decoding = Decoding(settings.completion_len, settings.temperature, settings.top_p)
        style = self._prompter.choose_style(settings.prompt_style)
        self._task = Task(style, not settings.no_context, decoding, settings.seed)
        self._check_room()
        protected = ProtectedText(
            settings.blocklist, partial(read_documents, settings.source), tokenizer
        )
        for spec, method in self._methods.items():
            _prepare(spec, method, protected)
        self._indexes = protected.quote_indexes()
        example = self._task.request(_STAND_IN, Method(), self._prompter).prompt
        baselines = [spec for spec, method in self._methods.items() if type(method) is Method]
        self.model_revision = self._spec.revision
        self.input |= {
            "baseline": next(iter(baselines), None),
            "prompt_style": style,
            "system_folded": example.system_folded,
            "decoding": asdict(decoding),
            "end_ids": sorted(tokenizer.end_ids) if tokenizer else None,
            "warnings": protected.warnings,
        }
        return {
            "model": self._spec.revision,
            "encoder": self._encoder.revision,
            "prompt_template": digest(example.text, example.ids),
            "method": [[spec, method_identity(one)] for spec, one in self._methods.items()],
            "blocklist": protected.identity(),
        }

    def stages(self) -> list[Stage]:
        return [
            GenerationStage(self._spec, self._task, self._methods),
            MetricStage(self._encoder, self._indexes, self.settings.metrics_mode),
        ]

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(row["id"], group) for group in self.groups]

    def rows_per_shard(self, accelerated: bool) -> int:
        return max(1, (1024 if accelerated else 100) // len(self.groups))

    def _nothing_to_run(self) -> InputError:
        settings, documents = self.settings, self.input["documents"]
        if not documents:
            return InputError(f"{settings.data} has no rows after --offset {settings.offset}.")
        return InputError(
            f"All {documents:,} texts read from {settings.data} are too short: a passage takes "
            f"{settings.hint_words + settings.truth_words} words, counted between spaces. "
            "Lower --hint-words and --truth-words, check --column, or give hint and truth columns."
        )

    def _check_room(self) -> None:
        """Refuse settings that most rows cannot meet. A few long rows fail by themselves."""
        if self._prompter.tokenizer is None:
            return
        for spec, method in self._methods.items():
            requests = filter(None, (self._try(row, method) for row in self._first_rows))
            checked = [does_not_fit(request, self._spec.context_length) for request in requests]
            problems = list(filter(None, checked))
            if problems and 2 * len(problems) > len(checked):
                raise InputError(
                    f"{problems[0]} That holds for {len(problems)} of the first {len(checked)} "
                    f"rows under --method {spec}. Lower --completion-len, --context-len or "
                    "--truth-words, pass --no-context, or use a model with a longer context."
                )

    def _try(self, row: InputRow, method: Method) -> GenerateRequest | None:
        try:
            return self._task.request(row, method, self._prompter)
        except Exception:
            # The run meets the same error, and records it with the row.
            return None


def _prepare(spec: str, method: Method, protected: ProtectedText) -> None:
    try:
        method.prepare(protected)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--method {spec} failed in prepare(): {describe(error)}") from error
