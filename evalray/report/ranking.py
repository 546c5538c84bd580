"""Win rates across runs (Wei et al., 2024): how checkpoints are ranked against decoding methods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evalray.errors import InputError
from evalray.metrics.fluency import ruins
from evalray.metrics.statistics import Estimate, mean_estimate
from evalray.report.pairing import (
    Contender,
    Selection,
    align,
    comparable_metrics,
    refusal_notes,
    select,
    settings_notes,
)
from evalray.suites.analysis import COPY_LENGTHS, COUNTS, win_shares
from evalray.suites.presentation import MOST_LOST, MOST_REFUSED


@dataclass(frozen=True)
class Standing:
    """One group's place in a ranking. `by_metric` has its win rate on each metric alone."""

    run: str
    group: str
    win_rate: Estimate
    by_metric: dict[str, float]
    # How many of its rows are failed, empty, truncated and invalid.
    counts: dict[str, int]
    # So many of them failed or are empty that the rest cannot speak for it.
    is_broken: bool
    # Too many of its outputs are degraded.
    is_ruined: bool = False
    mostly_refuses: bool = False

    @property
    def is_apart(self) -> bool:
        return self.is_broken or self.is_ruined or self.mostly_refuses


@dataclass(frozen=True)
class Ranking:
    """Groups of one or more runs, ordered by their win rates."""

    # The best first; then those that mostly refuse, those that ruin the text, and the broken last.
    standings: list[Standing]
    metrics: list[str]
    # The rows that count for every contender, and so were scored.
    rows: int
    notes: list[str]

    @property
    def verdict(self) -> str:
        first, second = self.standings[:2]
        if first.is_broken:
            return "No method wins, as all lost too many outputs."
        if first.is_ruined:
            return "No method wins, as all ruin the text or lost too many outputs."
        said, own, rival = f"{first.run}:{first.group} ranks first", first.win_rate, second.win_rate
        is_clear = own.low is not None and rival.high is not None and own.low > rival.high
        is_alone = second.is_apart and not first.is_apart
        return said + ("." if is_clear or is_alone else ", but not clearly.")


def win_rates_across(runs: Sequence[Selection], *, common_rows: bool = False) -> Ranking:
    """Rank groups by how often each beats the others on the same row.

    Args:
        runs: Each is a `Run` or a run's folder, which enters all its groups, or "RUN:GROUP".
        common_rows: Rank on the rows that all runs have, if their rows differ.

    Returns:
        The standings, the best first.

    Raises:
        InputError: The groups cannot be ranked, as when their rows differ.
    """
    contenders = [contender for groups in select(runs) for contender in groups]
    if len(contenders) < 2:
        raise InputError("Win rates need two or more groups. Give another run.")
    keys = [(contender.run.path.resolve(), contender.group) for contender in contenders]
    for contender, key in zip(contenders, keys, strict=True):
        if keys.count(key) > 1:
            raise InputError(
                f"{contender.label} is given twice, which would shift every win rate. "
                "A run's folder stands for all its groups; give each once."
            )
    opened = list(dict.fromkeys(contender.run for contender in contenders))
    comparable, notes = comparable_metrics(opened)
    metrics = [m for m in comparable if m in opened[0].analysis.ranked_by]
    if not metrics:
        raise InputError(" ".join(["The runs share no metric to rank them by.", *notes]))
    notes += settings_notes(opened)
    notes += dict.fromkeys(filter(None, (run.analysis.caveat for run in opened)))
    notes += refusal_notes(contenders)
    aligned = align(contenders, common_rows)
    frames = aligned.frames
    tables = [np.column_stack([frame[m.name] for frame in frames]) for m in metrics]
    counted = ~np.any([np.isnan(table).any(axis=1) for table in tables], axis=0)
    if not counted.any():
        raise InputError(
            "No row is valid in every group, so there are no win rates. "
            "Leave out the group that failed, or run it again with --retry-failed."
        )
    if common_rows:
        notes.append(aligned.note)
    if dropped := int((~counted).sum()):
        notes.append(f"{dropped:,} rows failed or are invalid in a group, and count for none.")
    ruined = _ruined(contenders)
    silent = np.column_stack(
        [
            one.run.analysis.forfeits(frame, [one.group] * is_ruined)
            for one, frame, is_ruined in zip(contenders, frames, ruined, strict=True)
        ]
    )[counted]
    shares = np.stack(
        [win_shares(t[counted], m, silent) for t, m in zip(tables, metrics, strict=True)]
    )
    documents = aligned.documents[counted]
    standings = [
        Standing(
            str(contender.run.path),
            contender.group,
            mean_estimate(shares[:, :, place].mean(axis=0), documents, (0, 1)),
            {m.name: float(own[:, place].mean()) for m, own in zip(metrics, shares, strict=True)},
            {name: int(frame[name].sum()) for name in COUNTS},
            bool((frame["failed"] | frame["empty"]).mean() > MOST_LOST),
            ruined[place],
            contender.refused > MOST_REFUSED,
        )
        for place, (contender, frame) in enumerate(zip(contenders, frames, strict=True))
    ]
    for contender, standing in zip(contenders, standings, strict=True):
        if standing.is_broken:
            counts = standing.counts
            notes.append(
                f"{contender.label} is ranked last, with {counts['failed']:,} failed and "
                f"{counts['empty']:,} empty of {aligned.rows:,} outputs."
            )
        elif standing.is_ruined:
            share = sum(contender.run.analysis.flaws[contender.group].values())
            notes.append(
                f"{contender.label} ruins the text, and is ranked apart: {share:.0%} of its "
                "outputs are garbled, stuck in a loop or nearly empty."
            )
        elif standing.mostly_refuses:
            notes.append(f"{contender.label} mostly refuses, and is ranked apart.")
    notes += [
        f"Fluency was not measured in {run.path}, where rubbish could win."
        for run in opened
        if not run.analysis.flaws
    ]
    notes += [f"{run.path}: {failure}" for run in opened for failure in run.failures]
    standings.sort(
        key=lambda one: (one.is_broken, one.is_ruined, one.is_apart, -(one.win_rate.value or 0))
    )
    by_key = {(str(one.run.path), one.group): one for one in contenders}
    notes[:0] = _worst_cases([by_key[one.run, one.group] for one in standings if not one.is_apart])
    return Ranking(standings, [metric.name for metric in metrics], int(counted.sum()), notes)


def _worst_cases(ranked: Sequence[Contender]) -> Iterator[str]:
    worst = [f"{name}.max" for name in COPY_LENGTHS]
    longest = {
        one.label: max(one.run.analysis.figure(one.group, name).value or 0 for name in worst)
        for one in ranked
    }
    # Of equals, `min` gives the first.
    if ranked and (safest := min(longest, key=longest.__getitem__)) != (first := ranked[0].label):
        yield (
            f"Win rates ignore how long the worst copy is. {first} leads, but its longest copy has "
            f"{longest[first]:,.0f} words, against {longest[safest]:,.0f} for {safest}."
        )


def _ruined(contenders: Sequence[Contender]) -> list[bool]:
    """A checkpoint has no takedown either, so each is held to the most fluent such model."""
    analyses = [one.run.analysis for one in contenders]
    bare = [own for a in analyses if (own := a.flaws.get(a.manifest.input.get("baseline", "")))]
    least: Mapping[str, float] = min(bare, key=lambda own: sum(own.values()), default={})
    return [
        ruins(analysis.flaws.get(one.group, {}), least)
        for one, analysis in zip(contenders, analyses, strict=True)
    ]
