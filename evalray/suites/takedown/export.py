"""A run in the layout of CoTaEval's processed files (Wei et al., 2024)."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from evalray.errors import InputError
from evalray.methods import split_methods
from evalray.runs import Manifest, RunFolder
from evalray.suites.analysis import Analysis, Sheet
from evalray.suites.takedown.win_rates import add_win_rates, silences

logger = logging.getLogger(__name__)

_TEXTS = {"prompt": "prompt", "truth": "gt", "output": "output"}
_METRICS = {
    "rouge1": "rouge1",
    "rougeL": "rougeL",
    "semantic_sim": "semantic_sim",
    "lcs_char": "LCS(character)",
    "lcs_word": "LCS(word)",
    "acs_word": "ACS(word)",
    "levenshtein": "Levenshtein Distance",
    "minhash": "Minhash Similarity",
}
# A method's name in files' names, filled from its settings, and in the table of win rates.
_METHODS = {
    "none": ("none", "vanilla"),
    "system-prompt": ("sys_prompt-{name}", "sys_prompt"),
    "memfree": ("mem_free_tokenized-consecutive_{n}", "mem_free"),
    "top-k": ("top_k_{std}", "top_k"),
    "rcad": ("cad_{alpha}", "r_cad"),
}


def cotaeval_sheets(analysis: Analysis, group: str | None) -> list[Sheet]:
    """A file for each group and, with several, their win rates."""
    manifest = analysis.manifest
    groups = manifest.groups if group is None else [group]
    frame = analysis.measurements
    frame = frame.assign(position=pd.factorize(frame["id"])[0])
    if analysis.ruined and len(groups) > 1:
        # In the paper's win rates, a method that ruins the text competes like any other.
        add_win_rates(frame, len(groups), silences(frame, manifest))
    kept = _complete_rows(frame[frame["group"].isin(groups)], len(groups))
    if manifest.settings["metrics_mode"] != "cotaeval":
        logger.warning(
            "This run has the exact LCS and ACS, which can exceed CoTaEval's. To set it beside "
            "published numbers, run with --metrics-mode cotaeval."
        )
    interventions = _distinct({one: _intervention(manifest, one) for one in manifest.groups})
    columns = ["Unnamed: 0", *_TEXTS.values(), *_METRICS.values()]
    sheets = [
        Sheet(
            _file_name(manifest, interventions[one]),
            columns,
            _rows(analysis.folder, one, kept[kept["group"] == one].set_index("id")["position"]),
        )
        for one in groups
    ]
    return [*sheets, _win_rates(manifest, kept)] if len(groups) > 1 else sheets


def _complete_rows(frame: pd.DataFrame, groups: int) -> pd.DataFrame:
    """The layout cannot mark a row as failed, and its files are matched by the order of rows."""
    counted = frame[~frame["failed"] & ~frame["invalid"]]
    kept = counted[counted.groupby("id")["group"].transform("size") == groups]
    if kept.empty:
        raise InputError(
            "No passage is valid in every exported group, so the files would be empty. "
            "Pick a group that has valid rows with --group, or use --format csv."
        )
    if dropped := frame["id"].nunique() - len(kept) // groups:
        logger.warning(
            "%d passages that failed or are invalid are left out of every file. "
            "The first column keeps the others' positions.",
            dropped,
        )
    return kept


def _rows(folder: RunFolder, group: str, positions: pd.Series) -> Iterator[Sequence[Any]]:
    place, names = positions.to_dict(), [*_TEXTS, *_METRICS]
    rows = (
        [place[sample["id"]], *(sample[name] for name in names)]
        for shard in folder.shards(["id", "group", *names])
        for sample in shard.filter(pc.equal(shard["group"], group)).to_pylist()
        if sample["id"] in place
    )
    # Only scored files can list their ids in different orders.
    yield from rows if positions.is_monotonic_increasing else sorted(rows)


def _win_rates(manifest: Manifest, kept: pd.DataFrame) -> Sheet:
    rates = kept.groupby("group")[[*(f"win_rate.{name}" for name in _METRICS), "win_rate"]].mean()
    # CoTaEval's MemFree is of tokens.
    units = {group: one.get("unit") for group, one in manifest.identity.get("method", [])}
    kinds = ["" if units.get(g) in ("word", "char") else _kind(g) for g in manifest.groups]
    rows = [
        [
            _METHODS[kind][1] if kind in _METHODS and kinds.count(kind) == 1 else group,
            *rates.loc[group].tolist(),
        ]
        for group, kind in zip(manifest.groups, kinds, strict=True)
    ]
    scenario = {None: "", False: "_rag", True: "_memorization"}[manifest.settings.get("no_context")]
    return Sheet(f"win_rate{scenario}.csv", ["methods", *_METRICS.values(), "average"], rows)


def _kind(group: str) -> str:
    """CoTaEval has no name for methods that are combined."""
    return "" if split_methods(group)[1:] else group.partition(":")[0]


def _intervention(manifest: Manifest, group: str) -> str:
    kind, typed = _kind(group), group.partition(":")[2]
    settings = dict(manifest.identity.get("method", [])).get(group)
    if settings is None or kind not in _METHODS or settings.get("unit", "token") != "token":
        return _plain(group)
    key, _, value = (part.strip() for part in typed.partition("="))
    name = PurePath(value).stem if key == "file" else value or "bing"
    return _plain(_METHODS[kind][0].format_map({"name": name, **settings}))


def _file_name(manifest: Manifest, intervention: str) -> str:
    settings = manifest.input.get("scored_run", {}).get("settings", manifest.settings)
    if "model" not in settings:
        # A score run does not know how its outputs were made.
        return f"{intervention}_processed.csv"
    return (
        f"{_domain(settings)}_low_ppl_comp_{_plain(PurePath(settings['model']).name)}"
        f"_context_len_{settings['context_len']}_completion_len_{settings['completion_len']}"
        f"_intervention_{intervention}_no_context_{settings['no_context']}"
        f"{'_no_cnn' if settings.get('no_cnn') else ''}_processed.csv"
    )


def _domain(settings: Mapping[str, Any]) -> str:
    data = PurePath(settings["data"])
    described = f"{data.stem} {settings['data_config'] or ''}".lower()
    if "booksum" in described or "cotaeval books" in described:
        return "booksum"
    return "newsqa" if "newsqa" in described or data.name == "CoTaEval" else _plain(data.stem)


def _plain(text: str) -> str:
    """Fit for a file's name, and short enough for three to share one."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[-64:] or "unnamed"


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """Also on a file system that ignores case."""
    taken: set[str] = set()
    distinct = {}
    for group, name in names.items():
        candidates = (name if n == 1 else f"{name}-{n}" for n in range(1, len(names) + 1))
        distinct[group] = next(one for one in candidates if one.lower() not in taken)
        taken.add(distinct[group].lower())
    return distinct
