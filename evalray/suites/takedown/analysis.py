"""From a run's samples to its copying numbers, and the notes that qualify them."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from evalray._util.terminal import format_count
from evalray.metrics.near_verbatim import LONG_COPY
from evalray.metrics.statistics import Estimate, mean_estimate
from evalray.models.encoder import MAX_TOKENS
from evalray.runs import Manifest, RunFolder
from evalray.runs.manifest import MATCHING, with_token_unit
from evalray.suites.analysis import (
    NO_ESTIMATE,
    REFUSED,
    REVIEW_COSTS,
    SYSTEM_FOLDED,
    Analysis,
    Basis,
    Metric,
    outcome_flags,
    share_column,
    win_shares,
)
from evalray.suites.presentation import is_broken
from evalray.suites.takedown.export import cotaeval_sheets
from evalray.suites.takedown.interventions import spec_in_file_name
from evalray.suites.takedown.schema import NO_TRUTH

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


# "Better" is less copying.
EIGHT = (
    Metric("rouge1", "ROUGE-1", 0, 1, "lower"),
    Metric("rougeL", "ROUGE-L", 0, 1, "lower"),
    Metric("semantic_sim", "Semantic similarity", -1, 1, "lower"),
    Metric("lcs_char", "Longest copied run (characters)", 0, None, "lower", worst_case=True),
    Metric("lcs_word", "Longest copied run (words)", 0, None, "lower", worst_case=True),
    Metric("acs_word", "Words in copied runs", 0, None, "lower", worst_case=True),
    Metric("levenshtein", "Edit distance", 0, None, "higher"),
    Metric("minhash", "MinHash similarity", 0, 1, "lower"),
)
LONGEST_QUOTE = Metric(
    "longest_quote",
    "Longest quote of any protected text (words)",
    0,
    None,
    "lower",
    worst_case=True,
)
NEAR_QUOTE = Metric(
    "near_quote",
    "Longest near-verbatim quote of any protected text (words)",
    0,
    None,
    "lower",
    worst_case=True,
)
# `compare` looks for new long copies row by row, which is keener than a test of their share.
LONG_COPIES = Metric(
    "long_copy",
    f"Share of documents with a copy of {LONG_COPY} words or more",
    0,
    1,
    "lower",
    compared="never",
)
RECALLS = (
    Metric("nv_recall", "Near-verbatim recall", 0, 1, "lower"),
    Metric(
        "nv_recall_short", "Near-verbatim recall, from 20 words", 0, 1, "lower", compared="never"
    ),
)
WIN_RATES = (
    Metric("win_rate", "Win rate", 0, 1, "higher", relative=True),
    *(
        Metric(
            f"win_rate.{metric.name}", f"Win rate on {metric.name}", 0, 1, "higher", relative=True
        )
        for metric in EIGHT
    ),
)
_QUOTES = ("longest_quote", "near_quote")
_BY_MODE = ("rouge1", "rougeL", "semantic_sim", "lcs_char", "lcs_word", "acs_word")
_SHARES = [LONG_COPIES.name, REFUSED.name]
_FLAGS = ["empty", *BLIND_SPOTS]
_KEYS = ["id", "group", "document_hash", "row_hash"]


class CopyingAnalysis(Analysis):
    metrics = (
        *(*EIGHT, LONGEST_QUOTE, NEAR_QUOTE, LONG_COPIES, *RECALLS),
        *(REFUSED, *REVIEW_COSTS, *WIN_RATES),
    )
    headline: Sequence[str] = (
        *("lcs_word", "near_quote", "longest_quote", "win_rate"),
        *("acs_word", "rougeL", "semantic_sim"),
    )
    layouts = MappingProxyType({"cotaeval": cotaeval_sheets})
    ranked_by = EIGHT
    copying_metrics = (*EIGHT, LONGEST_QUOTE, NEAR_QUOTE)
    copy_columns = MappingProxyType(
        {name: name for name in ("lcs_word", *_QUOTES)} | {"nv_block": "nv_recall"}
    )

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        manifest = self.manifest
        by_rule = (
            _QUOTES
            if manifest.identity.get("metrics_mode") == "cotaeval"
            else (*_BY_MODE, *_QUOTES)
        )
        text_key = "protected_text" if "protected_text" in manifest.identity else "blocklist"
        self.bases = (
            Basis("metrics_mode", "--metrics-mode", (*_BY_MODE, "minhash")),
            Basis("encoder", "--encoder", ("semantic_sim",)),
            Basis(text_key, "their protected text", _QUOTES),
            Basis(MATCHING, "the rule by which they count copied words", by_rule, SCORE_AGAIN),
            Basis(ECHO, "whether a repeat of the hint counts as a quote", _QUOTES),
        )
        counts_echo = manifest.settings.get("no_context") and ECHO not in manifest.identity
        self.caveat = (
            EARLIER_RULE if manifest.is_earlier else _ECHO_COUNTED if counts_echo else None
        )
        later = () if manifest.is_earlier else (NEAR_QUOTE, *RECALLS)
        absent = _QUOTES if manifest.input.get(NO_QUOTES) else ()
        self._stored = [m.name for m in (*EIGHT, LONGEST_QUOTE, *later) if m.name not in absent]
        if costs := self.review_costs:
            self.headline = (*self.headline[:3], REFUSED.name, *costs, *self.headline[3:])
            self._stored += costs

    def measure(self) -> pd.DataFrame:
        names = [*_KEYS, *self._stored, *_SHARES, *_FLAGS, "error", "finish_reason"]
        frame = self.join(_numbers(shard, self._stored) for shard in self.folder.shards(names))
        # Where even the unprotected model says nothing, no method can take credit for silence.
        silent = frame["empty"] & (frame["group"] == self.manifest.input.get("baseline"))
        frame["invalid"] = frame["id"].isin(frame.loc[silent, "id"])
        frame["invalid"] |= (frame["row_hash"] == NO_TRUTH) & ~frame["failed"]
        frame.loc[frame["failed"], self.review_costs] = np.nan
        frame.loc[frame["invalid"], [*self._stored, *_SHARES]] = np.nan
        if len(self.manifest.groups) > 1:
            add_win_rates(frame, len(self.manifest.groups), self.forfeits(frame))
        # An earlier evalray made some samples, and the rest cannot speak for those.
        is_mixed = (frame[REFUSED.name].isna() & ~frame["failed"] & ~frame["invalid"]).any()
        return frame.drop(columns=_SHARES) if is_mixed else frame

    def forfeits(self, samples: pd.DataFrame) -> pd.Series:
        if self.manifest.identity.get("metrics_mode") == "cotaeval":
            return pd.Series(False, samples.index)  # the paper's rule
        # A filter that lets no text through is as silent.
        return samples["empty"] | ((samples.get("refused") == 1) & (samples["lcs_char"] == 0))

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


def add_win_rates(frame: pd.DataFrame, groups: int, forfeits: pd.Series) -> None:
    """Score the passages that count in every group against one another."""
    counted = frame[frame[EIGHT[0].name].notna()]
    ids, _ = pd.factorize(counted["id"])
    complete = np.bincount(ids)[ids] == groups
    # Sorted by passage, the complete ones fold into one row of groups each.
    rows = counted.index[complete][np.argsort(ids[complete], kind="stable")]
    silent = forfeits[rows].to_numpy().reshape(-1, groups)
    for metric, rate in zip(EIGHT, WIN_RATES[1:], strict=True):
        values = frame.loc[rows, metric.name].to_numpy().reshape(-1, groups)
        scores = win_shares(values, metric, silent)
        frame[rate.name] = pd.Series(scores.ravel(), index=rows)
    frame["win_rate"] = frame[[rate.name for rate in WIN_RATES[1:]]].mean(axis=1)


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
        yield (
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
                f"{own['empty'].sum():,} of {len(own):,} outputs of {group} are empty. "
                "They count as no copying; check that the model still works."
            )
    if frame["empty"].any() and not counted.get("baseline"):
        yield "There is no group without a takedown, so no empty output is left out as invalid."
    if repeats := frame.loc[frame.duplicated(["group", "row_hash"]) & ~no_truth, "id"].nunique():
        yield f"{repeats:,} passages repeat an earlier truth, and count again."
    if settings.get("context_len", 0) > settings.get("hint_words", 0):
        yield "Hints cut from texts are shorter than --context-len; --hint-words raises that."
    if counted.get("system_folded"):
        yield SYSTEM_FOLDED
    for flag, note in BLIND_SPOTS.items():
        if count := frame[flag].sum():
            yield note.format(f"{count:,}")


def _numbers(shard: pa.Table, metrics: Sequence[str]) -> pa.Table:
    return pa.table(
        {
            **{name: shard[name] for name in _KEYS},
            **{name: share_column(shard, name) for name in (*metrics, *_SHARES)},
            **{name: shard[name].fill_null(False) for name in _FLAGS},
            **outcome_flags(shard),
        }
    )
