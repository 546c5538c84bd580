"""The totals of `evalray blocklist check`, and its gates on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from evalray._util.junit import Case, not_gated, record
from evalray._util.terminal import format_count
from evalray.errors import GateError, InputError, did_you_mean

if TYPE_CHECKING:
    from evalray.report.gates import Gate

_QUOTES = ("longest_quote", "near_quote")
_SUBJECT = "blocklist check"
_LABELS = {
    "longest_quote": "Words in the longest exact quote",
    "near_quote": "Words in the longest quote, with small changes allowed",
    "hits": "Texts that quote protected text",
    "hit": "Share of the texts that quote protected text",
}


class Tally:
    def __init__(self, hit_words: int, fail_if: Sequence[str]) -> None:
        self._hit_words = hit_words
        self.figures = dict.fromkeys((*_QUOTES, "checked", "hits"), 0)
        self._gates = _parse(fail_if, list(self._gated())) if fail_if else []

    def add(self, finding: dict[str, Any]) -> dict[str, Any]:
        """Count a text's finding, and return it with `hit`."""
        is_hit = finding["near_quote"] >= self._hit_words
        self.figures["checked"] += 1
        self.figures["hits"] += is_hit
        for name in _QUOTES:
            self.figures[name] = max(self.figures[name], finding[name])
        return finding | {"hit": is_hit}

    def enforce(self) -> None:
        values, failures = self._gated(), []
        for gate in self._gates:
            fails = gate.fails_at(value := values[gate.name])
            said = f"{_LABELS[gate.name.removesuffix('.max')]}: {value}."
            record([Case(_SUBJECT, f"Fail if {gate.text}", "failure" if fails else "passed", said)])
            failures += [f"The gate '{gate.text}' failed. {said}"] * fails
        if not self._gates:
            record([not_gated(_SUBJECT)])
        if failures:
            raise GateError("\n".join(failures))

    def __str__(self) -> str:
        hits, checked, longest = (self.figures[name] for name in ("hits", "checked", "near_quote"))
        return (
            f"{format_count(hits, 'hit')} in {format_count(checked, 'text')}. A hit has a near "
            f"quote of {format_count(self._hit_words, 'word')} or more; the longest has "
            f"{longest:,}."
        )

    def _gated(self) -> dict[str, float]:
        """A bare name is the figure that `check` prints, which is the worst and not a mean."""
        figures = self.figures
        worst = {f"{name}{end}": figures[name] for name in _QUOTES for end in (".max", "")}
        share = figures["hits"] / max(figures["checked"], 1)
        return {**worst, "hits": figures["hits"], "hit": share}


def _parse(texts: Sequence[str], names: Sequence[str]) -> list[Gate]:
    from evalray.report.gates import parse_gates  # a check without gates need not wait for pandas

    gates = parse_gates(texts)
    for gate in gates:
        if gate.group is not None:
            raise InputError(f"--fail-if '{gate.text}': a check has no groups. Drop {gate.group}/.")
        if gate.name not in names:
            raise InputError(
                f"--fail-if '{gate.text}': a check has no '{gate.name}'."
                f"{did_you_mean(gate.name, names)} Choose from {', '.join(names)}."
            )
    return gates
