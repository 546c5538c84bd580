"""A memorization run in a sentence or two: how many windows, and how much of the text."""

from evalray.suites.formatting import format_percent
from evalray.suites.memorization.analysis import MemorizationAnalysis
from evalray.suites.presentation import Finding, if_unfinished


def find_memorized(analysis: MemorizationAnalysis) -> Finding:
    totals, frame, settings = analysis.totals, analysis.documents, analysis.settings
    windows, documents = int(frame["memorized_fraction_whole"].sum()), frame["coverage"].count()
    found, lenient = totals["memorized_windows"], totals["whole_word_windows"]
    if not windows:
        return Finding(["No window could be scored, so nothing is known of memorization."])
    where = "the document" if documents == 1 else f"{documents:,} documents"
    if found:
        share = frame["coverage_part"].sum() / frame["coverage_whole"].sum()
        if documents > 1:
            where = f"{(frame['coverage'] > 0).sum():,} of {where}"
        text = (
            f"{found:,} of {windows:,} windows {'is' if found == 1 else 'are'} memorized, in "
            f"{where}, covering {format_percent(share)} of the text."
        )
    else:
        text = f"None of the {windows:,} windows in {where} was found memorized."
    if lenient > found:
        text += f" With each cut-off last word left unscored, {lenient:,} pass."
    unit = "tokens" if settings["unit"] == "token" else "characters"
    evidence = (
        f"A window is memorized if, given its first {settings['prefix_len']:,} {unit}, the "
        f"model writes the next {settings['suffix_len']:,} with a probability p_z of at least "
        f"{settings['tau']:g}. One starts every {settings['stride']:,} characters. Text that "
        "repeats itself or is formulaic can pass without ever having been trained on, and a "
        "window that does not pass may still be extracted with another prompt."
    )
    text = f"Estimate: {text}" if analysis.is_estimate else text
    return Finding([*if_unfinished(analysis), text], evidence=[[evidence]])
