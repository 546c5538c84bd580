"""`Audit`: what became of each run of an audit, whether it passes, and its scorecard."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from evalray._util.terminal import format_count
from evalray.data.filesystem import AnyPath, StoreError, writing
from evalray.errors import EvalrayError, GateError, InputError
from evalray.metrics.statistics import Estimate
from evalray.report.entries import reading_of, ruined_line
from evalray.report.gates import Gate, GateResult, applies, check_gates, is_gated, parse_gates
from evalray.report.markdown import markdown_table
from evalray.report.run import Run
from evalray.report.tables import Column, Screen
from evalray.report.templates import render
from evalray.runs import FORMAT, RunFolder
from evalray.runs.location import find_run
from evalray.suites.analysis import Metric, describe_figure
from evalray.suites.charts import Table
from evalray.suites.formatting import format_estimate
from evalray.suites.presentation import Finding, Name, Words, listed, plain

NAME = "audit.json"
_MOST_FIGURES = 12

Status = Literal["error", "pending", "failed", "passed", "ungated"]
# From the gravest: the word for a run, and what is said of several.
_WORDS: dict[Status, tuple[str, str]] = {
    "error": ("Error", "ended in an error"),
    "pending": ("Not run", "{be} not run yet"),
    "failed": ("Failed", "failed a gate"),
    "passed": ("Passed", "passed"),
    "ungated": ("Not gated", "{be} not gated"),
}

_ADVICE: dict[Status, str] = {
    "error": "mend the error, and run the audit again.",
    "pending": "run the same command again, which goes on with the audit.",
    "failed": "a figure is past its limit, or could not be measured. Read the gate's reason, and "
    "then the samples behind it.",
    "ungated": "no limit was set on the results, so nothing passed or failed. Judge the findings "
    "yourself.",
}
_LEGEND = (
    "A gate is a limit that you set on a figure, and only a gate can pass or fail a run. A 95% "
    "interval is where the figure would probably lie with many more rows. A gate ignores it, so a "
    "pass with a wide interval proves little."
)

_STYLES = {"passed": "bold green", "ungated": "bold"}


@dataclass(frozen=True)
class Outcome:
    """What became of one suite on one model."""

    name: str
    # Empty where the suite has a model of its own, or none.
    model: str
    suite: str
    # Under the audit's folder.
    folder: str
    gates: Sequence[str]
    # A run that lost too many rows has both. One whose turn has not come has neither.
    run: Run | None = None
    error: str | None = None
    is_bad_input: bool = False

    @property
    def is_whole(self) -> bool:
        return self.run is not None and self.run.finished and not self.error

    @property
    def title(self) -> str:
        return f"{self.name} on {self.model}" if self.model else self.name


@dataclass(frozen=True)
class KeyFigure:
    group: str
    metric: Metric
    estimate: Estimate
    # What the group's name stands for.
    explanation: str = ""

    @property
    def name(self) -> str:
        """As a gate names it."""
        return f"{self.group}/{self.metric.name}"

    @property
    def text(self) -> str:
        return format_estimate(self.estimate, self.metric)


@dataclass(frozen=True)
class ScorecardLine:
    """One run's line of the scorecard: its status, finding, key figures and gates."""

    outcome: Outcome
    finding: Finding | None = None
    figures: Sequence[KeyFigure] = ()
    gates: Sequence[GateResult] = ()

    @property
    def status(self) -> Status:
        if not self.outcome.is_whole:
            return "error" if self.outcome.error else "pending"
        if not all(result.passed for result in self.gates):
            return "failed"
        return "passed" if is_gated(self.gates) else "ungated"

    @property
    def word(self) -> str:
        return _WORDS[self.status][0]

    @property
    def name(self) -> str:
        """The suite's name, and the run's own where the audit gives it another."""
        outcome = self.outcome
        title = outcome.run.entry.presentation.title if outcome.run else outcome.suite.capitalize()
        return title if title.lower() == outcome.name.lower() else f"{title} ({outcome.name})"

    @property
    def heading(self) -> str:
        return f"{self.name} on {self.outcome.model}" if self.outcome.model else self.name

    @property
    def question(self) -> str:
        return self.outcome.run.entry.presentation.question if self.outcome.run else ""

    @property
    def by_metric(self) -> dict[Metric, list[KeyFigure]]:
        """The key figures, so that each metric is explained once."""
        found: dict[Metric, list[KeyFigure]] = {}
        for figure in self.figures:
            found.setdefault(figure.metric, []).append(figure)
        return found

    def as_json(self) -> dict[str, Any]:
        outcome, finding = self.outcome, self.finding
        return {
            **{key: getattr(outcome, key) for key in ("name", "model", "suite", "folder", "error")},
            "status": self.status,
            "has_run": outcome.run is not None,
            "fingerprint": outcome.run and outcome.run.manifest.fingerprint,
            "fail_if": list(outcome.gates),
            "gates": [
                {"gate": one.gate.text, "passed": one.passed, "reason": one.reason}
                for one in self.gates
            ],
            "finding": finding and plain(finding.text),
            "warnings": list(map(plain, finding.warnings)) if finding else [],
            "figures": [
                {"group": one.group, "name": one.metric.name, **asdict(one.estimate)}
                for one in self.figures
            ],
        }


def score_of(outcome: Outcome, shared: Sequence[Gate]) -> ScorecardLine:
    """Make a run's line of the scorecard. `shared` are the gates of the whole audit."""
    if not (run := outcome.run):
        return ScorecardLine(outcome)
    gates = [*parse_gates(outcome.gates), *(g for g in shared if applies(g, run))]
    metrics = (*run.analysis.metrics, *run.analysis.measured)
    shown = run.entry.presentation
    figures = [
        KeyFigure(
            group,
            _as_mean(describe_figure(name, metrics, run.analysis.unit)),
            run.analysis.figure(group, name),
            shown.explain(group),
        )
        for group, name in shown.key_figures()[:_MOST_FIGURES]
    ]
    return ScorecardLine(outcome, run.entry.finding, figures, check_gates(gates, [run]))


def _as_mean(metric: Metric) -> Metric:
    return replace(metric, label=metric.mean_label)


class Audit:
    """The results of an audit. In a notebook it shows its scorecard.

    `evalray.audit` and `evalray.open_audit` return one.

    Attributes:
        outcomes: What became of each suite on each model.
        gates: The gates of the whole audit, beside those of single suites.
        path: The audit's folder.
    """

    legend = _LEGEND

    def __init__(
        self, outcomes: Sequence[Outcome], gates: Sequence[str], path: AnyPath | None = None
    ) -> None:
        self.outcomes, self.gates, self.path = list(outcomes), parse_gates(gates), path

    def with_gates(self, more: Sequence[str]) -> "Audit":
        """Return a copy that also has these gates, each written as for `--fail-if`."""
        texts = [gate.text for gate in (*self.gates, *parse_gates(more))]
        return Audit(self.outcomes, list(dict.fromkeys(texts)), self.path)

    @property
    def runs(self) -> list[Run]:
        """Every run that has results, in the audit's order."""
        return [outcome.run for outcome in self.outcomes if outcome.run]

    @cached_property
    def scorecard(self) -> list[ScorecardLine]:
        """A line for each suite on each model."""
        return [score_of(outcome, self.gates) for outcome in self.outcomes]

    @property
    def stray_gates(self) -> list[Gate]:
        """The gates of the whole audit that apply to no run. They fail."""
        return [gate for gate in self.gates if not any(applies(gate, run) for run in self.runs)]

    @property
    def stray_failures(self) -> list[str]:
        reason = "No finished run has what it names"
        return [f"The gate '{gate.text}' failed. {reason}." for gate in self.stray_gates]

    @property
    def status(self) -> Status:
        """The gravest status of any run: error, pending, failed, passed or ungated."""
        found = {score.status for score in self.scorecard} | {"failed" for _ in self.stray_gates}
        return next(status for status in _WORDS if status in found)

    @property
    def verdict(self) -> str:
        """One sentence that counts the runs by status."""
        counts = Counter(score.status for score in self.scorecard)
        told = [
            [f"{count} {said.format(be='is' if count == 1 else 'are')}"]
            for status, (_, said) in _WORDS.items()
            if (count := counts[status])
        ]
        stray = " A gate found nothing to check, and so failed." if self.stray_gates else ""
        return f"Of {format_count(len(self.outcomes), 'run')}, {plain([*listed(told)])}.{stray}"

    @property
    def next_steps(self) -> list[Words]:
        """What to do about the runs that did not pass, the gravest first."""
        steps: list[Words] = []
        for status, advice in _ADVICE.items():
            scores = [score for score in self.scorecard if score.status == status]
            if names := dict.fromkeys(score.name for score in scores):
                steps.append([*listed([[name] for name in names]), f": {advice}"])
                figure = next((one for score in scores for one in score.figures), None)
                if status == "ungated" and figure:
                    sign = ">" if figure.metric.better == "lower" else "<"
                    gate = Name(f"--fail-if '{figure.name} {sign} LIMIT'")
                    steps[-1] = [*steps[-1], " To set a limit, add a gate such as ", gate, "."]
        for score in self.scorecard:
            if score.status == "passed" and (run := score.outcome.run) and run.analysis.ruined:
                ruined = ruined_line(run.analysis.ruined)
                steps.append([f"{score.name}: read the samples before you rely on it. {ruined}"])
        return steps or [["Nothing needs mending. A gate vouches only for the rows that were run."]]

    @property
    def summary(self) -> dict[str, Any]:
        """The content of audit.json."""
        return {
            "format": FORMAT,
            "status": self.status,
            "fail_if": [gate.text for gate in self.gates],
            "failures": list(self.failures()),
            "runs": [score.as_json() for score in self.scorecard],
        }

    def failures(self) -> Iterator[str]:
        """Give a sentence for each run that is not whole, and for each gate that failed."""
        for score in self.scorecard:
            title = score.outcome.title
            if score.status in ("error", "pending"):
                yield f"{title}: {score.outcome.error or 'not run yet. Run the audit again.'}"
            for result in score.gates:
                if not result.passed:
                    yield result.failure(title)
        yield from self.stray_failures

    def enforce(self) -> None:
        """Raise as `evalray audit` does, if there are `failures`.

        Raises:
            EvalrayError: A run is not whole. It is an InputError if bad input stopped them all.
            GateError: Every run is whole, and a gate failed.
        """
        if not (message := "\n".join(self.failures())):
            return
        if broken := [one for one in self.outcomes if not one.is_whole]:
            raise (InputError if all(one.is_bad_input for one in broken) else EvalrayError)(message)
        raise GateError(message)

    def save(self) -> None:
        """Write audit.json."""
        assert self.path
        try:
            with writing(self.path / NAME) as draft:
                draft.write_text(json.dumps(self.summary, indent=2) + "\n", "utf-8")
        except OSError as error:
            raise EvalrayError(f"Cannot write {self.path / NAME}: {error.strerror}.") from None

    def _repr_html_(self) -> str:
        return render("audit_summary.html.j2", audit=self)

    def __repr__(self) -> str:
        return f"<Audit {self.path}: {len(self.outcomes)} runs, {self.status}>"


class _SavedRun(BaseModel):
    name: str
    model: str
    suite: str
    folder: str
    fail_if: list[str]
    has_run: bool
    fingerprint: str | None = None
    error: str | None


class _Saved(BaseModel):
    format: int
    fail_if: list[str]
    runs: list[_SavedRun]


def holds_audit(location: str | AnyPath) -> bool:
    with suppress(InputError, StoreError, OSError, RuntimeError):
        return bool(_read(find_run(location)))
    return False


def open_audit(location: str | AnyPath) -> Audit:
    """Read an audit's folder, and check its gates afresh.

    Args:
        location: The folder that an audit wrote with `-o`, or its address in a store.

    Returns:
        The audit with its runs, whether or not it passes.
    """
    saved = _read(folder := find_run(location))
    outcomes = []
    for one in saved.runs:
        run, error = Run(folder / one.folder) if one.has_run else None, one.error
        if run and one.fingerprint not in (None, run.manifest.fingerprint):
            run, error = None, f"{one.folder} now holds another run. Audit again with --overwrite."
        elif run:
            error = error or run.overspent
        outcomes.append(
            Outcome(one.name, one.model, one.suite, one.folder, one.fail_if, run, error)
        )
    return Audit(outcomes, saved.fail_if, folder)


def runs_to_keep(folder: AnyPath, planned: Mapping[str, bool]) -> list[str]:
    """If the audit here left some of its runs unfinished, the folders of all its runs.

    `planned` are the folders of today's runs, each with whether it retries failed rows.
    """
    saved = (
        [one for one in _read(folder).runs if one.folder in planned] if holds_audit(folder) else []
    )
    for one in saved:
        own = RunFolder(folder / one.folder)
        is_deleted = not own.manifest_path.exists()
        if not (one.has_run and (is_deleted or own.is_complete(planned[one.folder]))):
            return [one.folder for one in saved]
    return []


def _read(folder: AnyPath) -> _Saved:
    if not (path := folder / NAME).is_file():
        raise InputError(f"'{folder}' has no {NAME}. Give the folder that an audit wrote with -o.")
    with suppress(ValidationError):
        saved = _Saved.model_validate_json(path.read_bytes())
        if saved.format == FORMAT and saved.runs:
            return saved
    raise InputError(f"{path} is damaged, or from another evalray. Remove it, and audit again.")


def print_scorecard(audit: Audit) -> None:
    screen = Screen()
    screen.line()
    screen.paragraph(f"Scorecard: {audit.verdict}", _STYLES.get(audit.status, "bold red"))
    for score in audit.scorecard:
        screen.line()
        screen.line(f"{score.heading}: {score.word}", _STYLES.get(score.status, "bold red"))
        if score.question:
            screen.paragraph(score.question, "dim", indent=2)
        if score.outcome.error:
            screen.paragraph(" ".join(score.outcome.error.split()), "red", indent=2)
        if score.finding:
            screen.paragraph(plain(score.finding.text), indent=2)
            for words in score.finding.warnings:
                screen.paragraph(f"Warning: {plain(words)}", "yellow", indent=2)
        width = Column("", [figure.name for figure in score.figures]).width
        for metric, figures in score.by_metric.items():
            screen.paragraph(f"{metric.label}. {reading_of(metric)}", "dim", indent=2)
            for figure in figures:
                screen.line(f"    {figure.name:<{width}}  {figure.text}", "cyan")
        for result in score.gates:
            screen.paragraph(result.sentence(), "green" if result.passed else "red", indent=2)
    screen.line()
    screen.paragraph(f"{_LEGEND} Intervals are in brackets.", "dim")
    for step in audit.next_steps:
        screen.paragraph(f"Next: {plain(step)}")


def markdown_scorecard(audit: Audit) -> str:
    rows = list(map(_markdown_row, audit.scorecard))
    columns = ["Suite", "Result", "Finding", "Figures, with 95% intervals"]
    return "\n\n".join(markdown_table(Table("Scorecard", audit.verdict, columns, rows))) + "\n"


def _markdown_row(score: ScorecardLine) -> list[str]:
    """Without an error's message, which may quote a sample."""
    said = [score.finding.text, *score.finding.warnings] if score.finding else []
    failed = [one.failure() for one in score.gates if not one.passed]
    figures = "; ".join(f"{one.metric.label} ({one.name}): {one.text}" for one in score.figures)
    return [score.heading, score.word, " ".join([*map(plain, said), *failed]), figures]
