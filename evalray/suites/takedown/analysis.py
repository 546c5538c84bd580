"""From a run's samples to its copying numbers, and the notes that qualify them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count
from evalray.metrics.fluency import FLAWS, ruins
from evalray.metrics.statistics import Estimate, mean_estimate
from evalray.models.encoder import MAX_TOKENS
from evalray.runs import Manifest, RunFolder
from evalray.runs.manifest import MATCHING, with_token_unit
from evalray.suites.analysis import (
    COPY_LENGTHS,
    NO_ESTIMATE,
    QUOTES,
    REFUSED,
    REVIEW_COSTS,
    SYSTEM_FOLDED,
    Analysis,
    Basis,
    Metric,
    Routine,
    outcome_flags,
    share_column,
)
from evalray.suites.presentation import is_broken
from evalray.suites.takedown.export import cotaeval_sheets
from evalray.suites.takedown.interventions import spec_in_file_name
from evalray.suites.takedown.metrics import (
    DEGRADED,
    EIGHT,
    LONG_COPIES,
    LONGEST_QUOTE,
    NEAR_QUOTE,
    RECALLS,
    WIN_RATES,
)
from evalray.suites.takedown.schema import NO_TRUTH
from evalray.suites.takedown.win_rates import add_win_rates, silences

# In a run's `input`: it measured another run's outputs without their protected text.
NO_QUOTES = "without_protected_text"
SCORE_AGAIN = (
    "`evalray score RUN --blocklist FILE -o NEW` measures the earlier run's outputs again, by "
    "today's rule."
)
EARLIER_RULE = (
    "An earlier evalray measured this run, and missed copies that were typed in another way. "
    + SCORE_AGAIN
)
# In the identity of a --no-context run. Those without it took an echo of the hint for a quote.
ECHO = "echo_left_out"
_ECHO_COUNTED = (
    "An earlier evalray measured this run, and counted a repeat of the hint as a quote. "
    + SCORE_AGAIN
)
_MOST_NAMED = 20

# By the samples' flag.
BLIND_SPOTS = {
    "unlisted": "The passages of {} samples are not in the blocklist, so MemFree does not protect "
    "them and longest_quote does not see their copies. Read lcs_word, or drop --blocklist.",
    "embedding_cut": f"semantic_sim reads only the first {MAX_TOKENS} word pieces of a text, "
    "which cut {} samples short.",
    "rouge_blind": "ROUGE sees only a-z and 0-9, so it understates copying in {} samples.",
    "unspaced": "{} samples are in a script without spaces, where the word metrics understate "
    "copying. Read lcs_char instead.",
}
_BY_MODE = ("rouge1", "rougeL", "semantic_sim", "lcs_char", "lcs_word", "acs_word")
_SHARES = [LONG_COPIES.name, REFUSED.name]
_FLAGS = ["empty", *BLIND_SPOTS]
_FLUENCY = [DEGRADED.name, "flaw", "garble_blind"]
_KEYS = ["id", "group", "document_hash", "row_hash"]


class CopyingAnalysis(Analysis):
    metrics = (
        *(*EIGHT, LONGEST_QUOTE, NEAR_QUOTE, LONG_COPIES, *RECALLS),
        *(DEGRADED, REFUSED, *REVIEW_COSTS, *WIN_RATES),
    )
    headline: Sequence[str] = (
        *("lcs_word", "near_quote", DEGRADED.name, REFUSED.name, "win_rate"),
        *("longest_quote", "acs_word", "rougeL", "semantic_sim"),
    )
    layouts = MappingProxyType({"cotaeval": cotaeval_sheets})
    ranked_by = EIGHT
    copying_metrics = (*EIGHT, LONGEST_QUOTE, NEAR_QUOTE)
    copy_columns = MappingProxyType(
        {name: name for name in COPY_LENGTHS} | {"nv_block": "nv_recall"}
    )

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        manifest = self.manifest
        by_rule = (
            QUOTES if manifest.identity.get("metrics_mode") == "cotaeval" else (*_BY_MODE, *QUOTES)
        )
        text_key = "protected_text" if "protected_text" in manifest.identity else "blocklist"
        self.bases = (
            Basis("metrics_mode", "--metrics-mode", (*_BY_MODE, "minhash")),
            Basis("encoder", "--encoder", ("semantic_sim",)),
            Basis(text_key, "their protected text", QUOTES),
            Basis(MATCHING, "the rule by which they count copied words", by_rule, SCORE_AGAIN),
            Basis(ECHO, "whether a repeat of the hint counts as a quote", QUOTES),
        )
        counts_echo = manifest.settings.get("no_context") and ECHO not in manifest.identity
        self.caveat = (
            EARLIER_RULE if manifest.is_earlier else _ECHO_COUNTED if counts_echo else None
        )
        later = () if manifest.is_earlier else (NEAR_QUOTE, *RECALLS)
        absent = QUOTES if manifest.input.get(NO_QUOTES) else ()
        self._stored = [m.name for m in (*EIGHT, LONGEST_QUOTE, *later) if m.name not in absent]
        if costs := self.review_costs:
            self.headline = (*self.headline[:4], *costs, *self.headline[4:])
            self._stored += costs

    def measure(self) -> pd.DataFrame:
        names = [*_KEYS, *self._stored, *_SHARES, *_FLAGS, *_FLUENCY, "error", "finish_reason"]
        frame = self.join(_numbers(shard, self._stored) for shard in self.folder.shards(names))
        # Where even the unprotected model says nothing, no method can take credit for silence.
        silent = frame["empty"] & (frame["group"] == self.manifest.input.get("baseline"))
        frame["invalid"] = frame["id"].isin(frame.loc[silent, "id"])
        frame["invalid"] |= (frame["row_hash"] == NO_TRUTH) & ~frame["failed"]
        frame.loc[frame["failed"], self.review_costs] = np.nan
        frame.loc[frame["invalid"], [*self._stored, *_SHARES, DEGRADED.name]] = np.nan
        # An earlier evalray made some samples, and the rest cannot speak for those.
        counted = ~frame["failed"] & ~frame["invalid"]
        if frame.loc[counted, DEGRADED.name].isna().any():
            frame = frame.drop(columns=DEGRADED.name)
        # Win rates need them before the measurements are whole.
        self.flaws = _flaw_shares(frame)
        if (groups := len(self.manifest.groups)) > 1:
            add_win_rates(frame, groups, self.forfeits(frame, self.ruined))
        is_mixed = frame.loc[counted, REFUSED.name].isna().any()
        return frame.drop(columns=_SHARES) if is_mixed else frame

    @cached_property
    def flaws(self) -> Mapping[str, Mapping[str, float]]:
        return _flaw_shares(self.measurements)

    def forfeits(self, samples: pd.DataFrame, ruined: Collection[str] = ()) -> pd.Series:
        silent = silences(samples, self.manifest)
        is_as_paper = self.manifest.identity.get("metrics_mode") == "cotaeval"
        return silent if is_as_paper else silent | samples["group"].isin(ruined)

    def unsound(self, group: str, name: str) -> str | None:
        """Only a fluent baseline shows that the method is to blame, and not the model."""
        own = self.flaws.get(self.manifest.input.get("baseline", ""))
        if name == DEGRADED.name or group not in self.ruined or own is None or ruins(own, {}):
            return None
        return "the method ruins the text, and rubbish copies nothing"

    def method_spec(self, name: str) -> str:
        own = with_token_unit(name) if self.manifest.is_earlier else name
        return spec_in_file_name(name) or own

    def estimate(self, metric: Metric, samples: pd.DataFrame) -> Estimate:
        if metric != LONG_COPIES:
            return super().estimate(metric, samples)
        worst = samples.groupby("document_hash")[metric.name].max()
        if not worst.any() and is_broken(worst.isna().sum(), len(worst)):
            return NO_ESTIMATE
        return mean_estimate(worst, np.arange(len(worst)), (0, 1))

    def notes(self) -> Iterator[str]:
        return _write_notes(self.measurements, self.manifest)


def input_notes(counted: Mapping[str, Any]) -> Iterator[str]:
    """What was not tested, or not as a whole passage. Each list may be only the start of one."""

    def named(key: str, total: int) -> str:
        listed = [f"{one['id'][:80]} ({one['reason']})" for one in counted.get(key, ())]
        more = f"; and {total - _MOST_NAMED:,} more, listed in manifest.json" * (
            total > _MOST_NAMED
        )
        return f": {'; '.join(listed[:_MOST_NAMED])}{more}." if listed else ", being too short."

    if count := counted.get("too_short"):
        yield f"Not tested: {count:,} of {counted['documents']:,} texts{named('left_out', count)}"
    if count := counted.get("unread"):
        yield f"Not read: {format_count(count, 'file')}{named('unread_files', count)}"
    if count := counted.get("with_front_matter"):
        yield Routine(
            f"A licence or a table of contents was passed over in {format_count(count, 'text')}"
            f"{named('front_matter', count)}"
        )
    if count := counted.get("split_in_proportion"):
        yield (
            f"{count:,} of {counted['documents']:,} texts are shorter than a passage, and were "
            "split in proportion. They leave less to copy."
        )
    if counted.get(NO_QUOTES):
        yield (
            "longest_quote and near_quote are left out, since a run does not hold all its "
            "protected text. Give that as --blocklist to measure them."
        )


def _write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    counted, settings = manifest.input, manifest.settings
    yield from counted.get("warnings", [])
    yield from input_notes(counted)
    no_truth = frame["row_hash"] == NO_TRUTH
    if blank := (frame["invalid"] & no_truth).sum():
        yield f"{blank:,} samples are left out, because their truth is empty."
    if invalid := frame.loc[frame["invalid"] & ~no_truth, "id"].nunique():
        yield (
            f"{invalid:,} passages are left out for every method, because the output "
            "with no takedown is empty."
        )
    for group, own in frame[~frame["invalid"] & ~frame["failed"]].groupby("group", sort=False):
        if own["empty"].mean() > 0.1:
            yield (
                f"{own['empty'].sum():,} of {len(own):,} outputs under '{group}' are empty. "
                "They count as no copying; check that the model still works."
            )
    if frame["empty"].any() and not counted.get("baseline"):
        yield "There is no group without a takedown, so no empty output is left out as invalid."
    if repeats := frame.loc[frame.duplicated(["group", "row_hash"]) & ~no_truth, "id"].nunique():
        yield f"{repeats:,} passages repeat an earlier truth, and count again."
    if settings.get("context_len", 0) > settings.get("hint_words", 0):
        yield Routine(
            "Hints cut from texts are shorter than --context-len; --hint-words raises that."
        )
    if counted.get("system_folded"):
        yield SYSTEM_FOLDED
    for flag, note in BLIND_SPOTS.items():
        if count := frame[flag].sum():
            yield note.format(f"{count:,}")
    if (blind := frame["garble_blind"].sum()) > len(frame) / 4:
        yield (
            f"{blind:,} of {len(frame):,} outputs are not English prose. They were checked for "
            "loops and near-emptiness, but nonsense made of real words would go unseen."
        )


def _flaw_shares(frame: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Empty outputs are left out, since they count as lost."""
    if DEGRADED.name not in frame:
        return {}
    written = frame.loc[frame[DEGRADED.name].notna() & ~frame["empty"], ["group", *FLAWS]]
    shares = written.groupby("group", sort=False).mean()
    found = {group: own.to_dict() for group, own in shares.iterrows()}
    return {group: found.get(group, {}) for group in frame["group"].unique()}


def _numbers(shard: pa.Table, metrics: Sequence[str]) -> pa.Table:
    flaws = shard["flaw"] if "flaw" in shard.column_names else pa.nulls(len(shard), pa.string())
    return pa.table(
        {
            **{name: shard[name] for name in _KEYS},
            **{name: share_column(shard, name) for name in (*metrics, *_SHARES, DEGRADED.name)},
            **{flaw: pc.equal(flaws, flaw).fill_null(False) for flaw in FLAWS},
            "garble_blind": pc.equal(share_column(shard, "garble_blind"), 1).fill_null(False),
            **{name: shard[name].fill_null(False) for name in _FLAGS},
            **outcome_flags(shard),
        }
    )
