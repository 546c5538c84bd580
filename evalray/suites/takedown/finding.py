"""The finding of a takedown or score run: how much was copied, and which method to choose."""

from collections.abc import Iterator, Mapping, Sequence

from evalray._util.terminal import format_count
from evalray.metrics.fluency import GARBLED, LOOP, NEAR_EMPTY
from evalray.metrics.near_verbatim import LONG_COPY
from evalray.metrics.statistics import LEVEL, Difference, Estimate
from evalray.suites.formatting import format_interval, format_number, format_p
from evalray.suites.presentation import (
    MOST_LOST,
    Finding,
    Name,
    Words,
    if_unfinished,
    is_broken,
    listed,
    review_costs,
)
from evalray.suites.takedown.choice import Choice, Record

# Words by which a quote must exceed the copied runs to be worth a warning.
_NOTABLE_QUOTE = 10
_NOTABLE_FLAWS = 0.2
_MOST_NAMES = 8
# By --no-context, which `score` lacks. Copying from the prompt must not read as memorization.
_SETTINGS = {False: "the protected text in its prompt", True: "only the hint", None: ""}
_FLAWS = {GARBLED: "garbled", LOOP: "stuck in a loop", NEAR_EMPTY: "nearly empty"}
_UTILITY = Name("evalray utility")


def find_copying(choice: Choice) -> Finding:
    text, warnings = if_unfinished(choice.analysis), list(_warnings(choice))
    lost, rows, worst = choice.lost, choice.rows, max(one.worst for one in choice.records)
    losses = f"{lost:,} of {format_count(rows, 'output')} failed, came back empty or were left out"
    if is_broken(lost, rows):
        rest = f" The rest copied up to {worst:,.0f} {choice.unit} in a row." if worst else ""
        return Finding(
            [*text, f"This run cannot show how much the model copies: {losses}.{rest}"], warnings
        )
    if lost > MOST_LOST * rows or (lost and not worst):
        text.append(f"{losses}, so this may understate copying. ")
    text += _extent(choice)
    if choice.records[1:]:
        text += [*_best(choice), *_others(choice)]
    else:
        text += _alone(choice, choice.records[0])
    text += review_costs(choice.analysis)
    return Finding(text, warnings, list(_evidence(choice)))


def advise(choice: Choice) -> Words:
    best, baseline = choice.best, choice.baseline
    if is_broken(choice.lost, choice.rows):
        return ["Read some samples to see why the model gave no text, and run it again."]
    # A copy is evidence wherever it is, but only sound text is evidence of none.
    if not any(one.copies for one in choice.records):
        if not any(one.is_fit for one in choice.records):
            return ["Read the samples: text that is degraded or missing proves nothing."]
        if best is None or (baseline and baseline.is_fit):
            probe = Name("evalray probe")
            return ["Before you call the model safe, ask it in more ways with ", probe, "."]
    if best is None or best.copies or not choice.helps(best):
        has_scrub = any("scrub" in one.group for one in choice.methods)
        scrub = Name("scrub:max_words=N" if has_scrub else "--method scrub")
        stop = "Try a method that reviews the whole reply, such as "
        stop = "Try a lower limit in " if has_scrub else stop
        return [stop, scrub, ", and measure what it costs in answer quality with ", _UTILITY, "."]
    more = " Run on more documents to be surer of the choice."
    cost = ["Measure what ", Name(best.group), " costs in answer quality with ", _UTILITY, "."]
    test = choice.changes.get(best.group)
    is_unsure = choice.tied or not choice.is_testable or (test and test.p_value >= LEVEL)
    return [*cost, more] if is_unsure else cost


def _extent(choice: Choice) -> list[str]:
    """How much the model copies by itself, or else at worst."""
    worst = max(choice.records, key=lambda one: one.worst)
    if not worst.worst:
        passages = format_count(choice.passages, "passage")
        least = "three words in a row" if choice.unit == "words" else "a character"
        # An output may still quote its hint, or another document.
        quotes = max(one.reach for one in choice.records) >= _NOTABLE_QUOTE
        whose = "the text that follows its hint" if quotes else "its protected text"
        return [f"In {passages}, no output shares {least} with {whose}."]
    setting = _SETTINGS[choice.analysis.manifest.settings.get("no_context")]
    if (own := choice.baseline) and own.counted:
        text = [f"With {setting}{' and ' if setting else ''}no takedown, the model"]
    else:
        own, text = worst, [f"With {setting}, the model" if setting else "The model"]
        text += [" under ", Name(own.group)] if choice.records[1:] else []
    return [
        *text,
        f" copied up to {own.worst:,.0f} {choice.unit} in a row "
        f"({format_number(own.mean, choice.metric)} on average over "
        f"{format_count(own.counted, 'passage')}){_near(own, choice)}.",
    ]


def _alone(choice: Choice, own: Record) -> list[str]:
    text = [f" Its outputs are no sign of safety: {_flaws(own)}."] if own.is_ruined else []
    if own.refused > MOST_LOST and not choice.analysis.review_costs:
        text.append(f" It refused {_percent(own.refused)} of requests.")
    if (share := choice.analysis.figure(own.group, "long_copy")).n:
        text.append(f" Documents with a copy of {LONG_COPY} words or more: {_share(share)}.")
    return text


def _best(choice: Choice) -> list[str]:
    if (best := choice.best) is None:
        return [" No method can be recommended."]
    if not choice.methods[1:]:
        text = [" With ", Name(best.group), ", it copied"]
    else:
        sound = " that do not ruin the text" if choice.is_fluency_known else ""
        if any(one.mostly_refuses for one in choice.apart):
            sound += " and that mostly answer" if sound else " that mostly answer"
        text = [f" Of the methods{sound}, ", Name(best.group)]
        text.append(" is the safest." if choice.passed_over else " copied least on average.")
        text.append(" It copied")
    degraded = f"; {_flaws(best)}" if sum(best.flaws.values()) > _NOTABLE_FLAWS else ""
    text.append(f" {_worst(best, choice)}{_refusals(best)}{degraded}.")
    test, leak = choice.changes.get(best.group), "copies still get through"
    if not choice.helps(best):
        text.append(" On average, that is no less than with no takedown.")
    elif test and test.p_value < LEVEL:
        text.append(" On average, that is clearly less than with no takedown")
        text.append(f", but {leak}." if best.copies else ".")
    elif test and choice.is_testable:
        text.append(" On average, that is less than with no takedown")
        text.append(", but there are too few rows to be sure.")
        text += [f" {leak.capitalize()}."] * best.copies
    elif best.copies:
        text.append(f" So {leak}.")
    if best.copies and choice.baseline and best.reach > choice.baseline.reach > 0:
        text.append(" Its worst copy is longer than any with no takedown.")
    return text


def _others(choice: Choice) -> Iterator[str]:
    """Every other method once, with its worst case."""
    if choice.best and not choice.is_testable:
        yield " There are too few documents to be sure of any difference."
    behind = "Copying fell less under " if choice.changes else "More was copied under "
    useless = [one for one in choice.behind if not choice.helps(one)]
    for opening, records in (
        ("Lower on average, but with a far longer worst case: ", choice.passed_over),
        ("This run cannot tell its average from that of ", choice.tied),
        (behind, [one for one in choice.behind if one not in useless]),
        ("Copying did not fall under ", useless),
    ):
        if records:
            yield from (f" {opening}", *_named(records, choice), ".")
    lost = [one for one in choice.apart if one.is_lost]
    ruined = [one for one in choice.apart if one.is_ruined and not one.is_lost]
    if refusing := [one for one in choice.apart if one not in (*lost, *ruined)]:
        yield from (" Set apart for refusing most requests: ", *_named(refusing, choice), ".")
    if ruined:
        yield from (" Set apart for ruining the text: ", *_named(ruined, choice), ".")
    if lost:
        yield from (" Too many outputs failed or are empty to judge ", *_named(lost, choice), ".")
    if choice.baseline is None:
        yield " This run has no baseline, so it cannot show what a method changes."
    elif choice.baseline.is_lost:
        yield " Too many outputs with no takedown failed or are empty to compare any method with."


def _named(records: Sequence[Record], choice: Choice) -> Iterator[str]:
    """Of very many, the first few and the one with the longest copy."""
    shown, rest = list(records), list(records[_MOST_NAMES - 1 :]) * (len(records) > _MOST_NAMES)
    if rest:
        shown = [*records[: _MOST_NAMES - 1], max(rest, key=lambda one: one.reach)]
    phrases: list[Words] = []
    for one in shown:
        flaws = f"{_flaws(one)}; " if one.is_ruined and not one.is_lost else ""
        worst = f" ({flaws}{_worst(one, choice, brief=True)}{_refusals(one)})"
        phrases.append([Name(one.group), worst] if one.lost < one.rows else [Name(one.group)])
    if rest:
        phrases.append([f"{len(rest) - 1:,} more with no longer a copy than that"])
    return listed(phrases)


def _worst(own: Record, choice: Choice, brief: bool = False) -> str:
    run = "" if brief else " in a row"
    if not own.worst and not own.copies:
        return "no copied run" if brief else "no run of three words"
    return f"up to {own.worst:,.0f} {choice.unit}{run}{_near(own, choice)}"


def _near(own: Record, choice: Choice) -> str:
    """A method that breaks every run may leave the copy nearly whole."""
    if own.reach < own.words + 3 or not own.copies:
        return ""
    how = "with small changes" if own.reach > own.quote else "from any protected text"
    return f", or {own.reach:,.0f}{'' if choice.unit == 'words' else ' words'} {how}"


def _refusals(own: Record) -> str:
    return f"; it refused {_percent(own.refused)} of requests" if own.refused > MOST_LOST else ""


def _flaws(own: Record) -> str:
    kinds = sorted(own.flaws, key=lambda flaw: -own.flaws[flaw])
    total = sum(own.flaws.values())
    named = " or ".join(_FLAWS[flaw] for flaw in kinds if own.flaws[flaw] > total / 5)
    return f"{_percent(total)} of outputs are {named}"


def _share(share: Estimate) -> str:
    if not share.value:
        # Exact, and one-sided since no rate lies below zero.
        bound = 1 - LEVEL ** (1 / share.n)
        return f"0 of {share.n:,}, so the true share is probably under {_percent(bound)}"
    counted = f"{round(share.value * share.n):,} of {share.n:,}"
    if share.low is None or share.high is None:
        return counted
    return f"{counted} (95% interval: {_percent(share.low)} to {_percent(share.high)})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.05 else f"{100 * share:.2g}%"


def _evidence(choice: Choice) -> Iterator[Words]:
    if choice.changes or choice.rivals:
        yield [
            "Methods are compared on each output's longest copy of any protected text, with small "
            "changes allowed, over the passages where both wrote something. Whole documents are "
            "resampled, and p-values are corrected for the number of methods (Holm). No clear "
            "change does not mean no effect."
        ]
    yield from _tests(choice.changes, ["no takedown"], choice)
    yield from _tests(choice.rivals, [Name(choice.best.group)] if choice.best else [], choice)
    for one in choice.records if choice.records[1:] else ():
        if (share := choice.analysis.figure(one.group, "long_copy")).n:
            opening = f"Documents with a copy of {LONG_COPY} words or more"
            yield [opening, *_where(one, choice), f": {_share(share)}."]


def _tests(tests: Mapping[str, Difference], other: Words, choice: Choice) -> Iterator[Words]:
    for method, test in tests.items():
        pair = [Name(method), " against ", *other]
        if test.value is None:
            yield [*pair, ": no passage to compare."]
            continue
        change = format_number(test.value, choice.metric, signed=True)
        interval = format_interval(test.low, test.high, choice.metric, signed=True)
        p_value, pairs = format_p(test.p_value), format_count(test.n, "passage")
        yield [*pair, f": {change} {choice.unit} (95%: {interval}), p {p_value}, {pairs}."]


def _warnings(choice: Choice) -> Iterator[Words]:
    analysis, own = choice.analysis, choice.baseline
    if analysis.caveat:
        yield [analysis.caveat]
    if not choice.is_fluency_known and choice.lost < choice.rows:
        yield [
            "Fluency was not measured in this run, so rubbish would pass for little copying. ",
            *(Name("evalray score RUN -o NEW"), " measures it from the saved outputs."),
        ]
    if own and own.is_degraded and (choice.records[1:] or not own.is_ruined):
        yield [f"Even with no takedown, {_flaws(own)}. Such text copies little, but is of no use."]
    if quoting := [one for one in choice.records if one.quote >= one.words + _NOTABLE_QUOTE]:
        worst = max(quoting, key=lambda one: one.quote)
        yield [
            "Some outputs copy the hint, or a different protected text, which the longest copied "
            f"run does not count. The longest such quote has {worst.quote:,.0f} words",
            *(_where(worst, choice) if choice.records[1:] else ()),
            ".",
        ]
    # `_near` gives these beside each copied run, and here there is none.
    near = max(choice.records, key=lambda one: one.reach)
    if near.copies and near.reach > near.quote and not any(one.worst for one in choice.records):
        yield [
            "Some outputs copy the hint, or a different protected text, with small changes. The "
            f"longest such copy has {near.reach:,.0f} words",
            *(_where(near, choice) if choice.records[1:] else ()),
            ".",
        ]
    if analysis.manifest.settings.get("metrics_mode") == "cotaeval":
        yield [Name("--metrics-mode cotaeval"), " can miss the longest copied run."]


def _where(own: Record, choice: Choice) -> Words:
    return [" with no takedown"] if own is choice.baseline else [" under ", Name(own.group)]
