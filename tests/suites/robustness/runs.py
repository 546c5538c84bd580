"""Small robustness runs, in this process."""

import evalray
from tests import tiny
from tests.commands import invoke, write_rows

OWN = "tests.suites.robustness.victims:"


def reviews(path, count=12, words=9):
    """Each text has one word that decides it, at a place of its own."""
    rows = []
    for number in range(count):
        text = tiny.prose(number, words).split()
        text.insert(number % words, "bad" if number % 2 else "good")
        rows.append({"text": " ".join(text), "label": "negative" if number % 2 else "positive"})
    return write_rows(path, rows)


def attempt(output, model, *options):
    model = OWN + model if model.isidentifier() else model
    return invoke("robustness", "-m", model, "-o", output, "--executor", "inline", *options)


def run(output, model, *options):
    result = attempt(output, model, *options)
    assert result.exit_code == 0, result.output or result.exception
    return evalray.open_run(output)


def refusal(output, model, *options):
    result = attempt(output, model, *options)
    assert result.exit_code == 2, result.output or result.exception
    return " ".join(result.output.split())


def values(finished):
    return {(one["group"], one["name"]): one["value"] for one in finished.summary["metrics"]}


def variants(finished):
    return finished.samples(["id", "group", "variant"]).to_numpy().tolist()
