"""`evalray memorization`: score every window of every text."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray.data import TEXT, Field, read_rows
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.models.backends import ModelSpec
from evalray.models.vllm_backend.arguments import cannot_score, logprobs_needed
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.memorization.reuse import MemorizationRule
from evalray.suites.memorization.schema import CARRIED, GROUP, PASSAGES_FILE, ROW, SAMPLE
from evalray.suites.memorization.settings import MemorizationSettings
from evalray.suites.memorization.stage import MemorizationStage
from evalray.suites.memorization.windows import (
    PROBES_PER_RANGE,
    Window,
    blank_samples,
    cut_ranges,
    probes_of,
    sample_id,
    windows_for,
)
from evalray.suites.reading import chosen, no_rows

logger = logging.getLogger(__name__)

_LAYOUT = (
    replace(TEXT, aliases=("reference_target", *TEXT.aliases)),
    *(
        Field(name, ("title",) if name == "content_title" else (), required=False, nested=True)
        for name in CARRIED
    ),
)
_MOST_NAMED = 20


class MemorizationSuite(Suite[MemorizationSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: MemorizationSettings) -> None:
        super().__init__(settings)
        self.groups = [GROUP]
        self.adds_samples = settings.coarse_stride is not None
        self._probes = 0
        self._beyond_vllm = cannot_score(settings.temperature, settings.top_k or 0)
        if self._beyond_vllm and settings.backend == "vllm":
            raise InputError(self._beyond_vllm)
        for gate in settings.fail_if:
            if "max_p_z" in gate and (settings.early_stop or settings.coarse_stride):
                logger.warning(
                    "The gate '%s' will fail: --early-stop and --coarse-stride give no max_p_z. "
                    "Gate on 'memorized_fraction > 0', with --tau as the limit.",
                    gate,
                )

    def rows(self) -> Iterator[InputRow]:
        settings = self.settings
        counts = {"documents": 0, "no_text": 0, "too_short": 0, "characters": 0, "windows": 0}
        self.input = {**counts, "skipped": [], "derived_files": [PASSAGES_FILE]}
        for row in chosen(read_rows(settings.source, [_LAYOUT]), settings):
            if not self.input["documents"]:
                # Only now, so that wrong data is reported without waiting for a tokenizer.
                self._find_model()
            self.input["documents"] += 1
            has_text, last = bool((row.values["text"] or "").strip()), None
            for last in cut_ranges(row, settings, self._windows) if has_text else ():
                if not self._probes:
                    self._check_room(last)
                self._probes += len(probes_of(last, settings.probe_step))
                yield last
            if last:
                self.input["characters"] += last["document_chars"]
                self.input["windows"] += last["document_windows"]
            else:
                self.input["too_short" if has_text else "no_text"] += 1
                self.input["skipped"] = [*self.input["skipped"], row.id][:_MOST_NAMED]
        if not self._probes:
            raise self._nothing_to_run()

    def prepare(self) -> dict[str, Any]:
        self.model_revision = self._spec.revision
        self.input["start_ids"] = list(self._windows.start_ids)
        return {
            "model": self._spec.revision,
            "tokenizer": digest(self._tokenizer.fingerprint, self._windows.start_ids),
        }

    def stages(self) -> list[Stage]:
        return [MemorizationStage(self._spec, self.settings)]

    def reuse_rule(self) -> MemorizationRule:
        return MemorizationRule(self._spec, self.settings.probe_step)

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(sample_id(row, n), GROUP) for n in probes_of(row, self.settings.probe_step)]

    def planned(self, samples: pa.Table) -> pa.Table:
        return samples.filter(pc.invert(samples["followed_up"])) if self.adds_samples else samples

    def count_samples(self, rows: int) -> int:
        return self._probes

    def count_tokens(self, row: InputRow) -> tuple[int, int]:
        return sum(len(window.ids) for window in self._encode(row)), 0

    def known_columns(self, row: InputRow, sample_id: str) -> InputRow:
        numbers = probes_of(row, self.settings.probe_step)
        samples = blank_samples(row, numbers, self.settings.stride)
        return next(sample for sample in samples if sample["id"] == sample_id)

    def rows_per_shard(self, accelerated: bool) -> int:
        return (8192 if accelerated else 256) // PROBES_PER_RANGE

    def _find_model(self) -> None:
        settings = self.settings
        top_k, changes = settings.top_k or 0, dict[str, Any](drafting=False)
        if self._beyond_vllm:
            changes["backend"] = "torch"
        elif top_k and settings.backend != "torch":
            changes["engine_arg"] = {**settings.engine_arg, "max_logprobs": logprobs_needed(top_k)}
        spec = ModelSpec.find(settings.model_copy(update={**changes, "max_model_len": None}))
        # Only a ceiling here, as in CleanSlate, whose configuration gives every model 4,096.
        if length := settings.max_model_len:
            changes["max_model_len"] = min(length, spec.context_length or length)
        self._spec = replace(spec, settings=settings.model_copy(update=changes)).expecting()
        tokenizer, checkpoint = self._spec.prompter().tokenizer, self._spec.checkpoint
        if not tokenizer or not checkpoint or checkpoint.is_encoder_decoder:
            raise InputError(
                f"'{settings.model}' is an encoder-decoder, which does not continue a text. "
                "Give a causal language model."
            )
        self._tokenizer, self._windows = tokenizer, windows_for(settings, tokenizer)

    def _encode(self, row: InputRow) -> list[Window]:
        return self._windows.of_range(row, probes_of(row, self.settings.probe_step))

    def _check_room(self, row: InputRow) -> None:
        """Refuse lengths that the model cannot hold. A few dense windows fail by themselves."""
        limit, shortest = self._spec.context_length, min(len(w.ids) for w in self._encode(row))
        if limit and shortest > limit:
            raise InputError(
                f"The first windows have {shortest:,} tokens or more, and the model holds "
                f"{limit:,}. Lower --prefix-len or --suffix-len."
            )

    def _nothing_to_run(self) -> InputError:
        settings, counts = self.settings, self.input
        if not counts["documents"]:
            return no_rows(settings)
        unit = "tokens" if settings.unit == "token" else "characters"
        return InputError(
            f"No text in {settings.data} holds a window of "
            f"{settings.prefix_len + settings.suffix_len:,} {unit}: {counts['too_short']:,} are "
            f"shorter and {counts['no_text']:,} are empty. Lower --prefix-len and --suffix-len, "
            "or check --column."
        )
