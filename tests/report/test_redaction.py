"""A redacted report names no row, work or file: not in the page, and not in the terminal."""

import csv
import io
import json
import re
import shutil
from html import unescape

import pytest

import evalray
from evalray.errors import InputError
from evalray.report.audit import Audit, Outcome
from evalray.report.html import write_report
from evalray.report.redaction import StandIns, stand_ins_of, without_names
from evalray.suites import SUITES
from tests import tiny
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer
from tests.report.runs import copying, make_run, passages
from tests.report.test_html import embedded
from tests.suites.robustness.runs import OWN

# Every id, title, author and file name here has it.
SECRET = "zebra"
TEXTS = [tiny.prose(number, 60) for number in range(3)]
OWN_SUITE = """
from evalray import Metric, SimpleSuite

class Own(SimpleSuite):
    inputs = ("question", "title")
    metrics = [Metric("size", "Size", 0, None, "lower")]

    def score(self, row, model):
        return {"size": len(model.generate(row["question"], 2))}
"""


def rows(folder, name, **fields):
    named = (
        {"id": f"Zebra tale {n}.txt", "title": f"The Zebra {n}", "author": "A. Zebra"}
        | {key: text if value is None else value for key, value in fields.items()}
        for n, text in enumerate(TEXTS)
    )
    return str(write_rows(folder / f"zebra-{name}.jsonl", named))


@pytest.fixture(scope="module")
def audit(tmp_path_factory, tiny_model, tiny_encoder):
    """A run of every suite, and a scan and a user's suite. The served model copies a work."""
    folder = tmp_path_factory.mktemp("every")
    (books := folder / "zebra-books").mkdir()
    for number, text in enumerate([*TEXTS, "Too short.", ""]):
        (books / f"Zebra {number}.txt").write_text(text)
    (books / "Zebra cover.png").write_bytes(b"\x89PNG")
    blocklist = str(folder / "zebra-list")
    assert invoke("blocklist", "build", "-d", books, "-o", blocklist).exit_code == 0
    (folder / "own.py").write_text(OWN_SUITE)
    works = rows(folder, "works", text=None)
    asked = rows(folder, "asked", question="Which?", answer="end", story_text=None)
    local, encoder = {"model": str(tiny_model), "device": "cpu"}, {"encoder": str(tiny_encoder)}
    with OpenAIServer() as server:
        server.answer = lambda _: TEXTS[0]
        served = {"model": "m", "backend": "openai", "base_url": server.url}
        lengths = {"hint_words": 10, "truth_words": 20, "completion_len": 4}
        windows = {"prefix_len": 30, "suffix_len": 30, "stride": 200}
        suites = [
            ("takedown", local | encoder | lengths | {"data": str(books)}),
            ("score", encoder | {"data": rows(folder, "pairs", output=None, truth=None)}),
            ("score", {"data": rows(folder, "log", output=None), "blocklist": blocklist}),
            ("probe", served | {"data": works, "probe": "title", "leak_words": 20}),
            ("probe", served | {"data": str(books), "probe": "prefix", "hint_words": 5}),
            ("utility", served | {"task": f"blocklisted={asked}", "protect": str(books)}),
            ("memorization", local | windows | {"data": works}),
            ("memorization", local | windows | {"data": str(books)}),
            ("validate", served | {"data": asked}),
            (
                "selfcheck",
                {"data": rows(folder, "said", response="It sank.", samples=["It sank.", "No."])}
                | {"scorer": "ngram"},
            ),
            (
                "conflicts",
                served
                | {"data": rows(folder, "qa", question="Which?", context="The end", answers="end")}
                | {"filter": "none", "shots": 0},
            ),
            (
                "robustness",
                {"model": f"{OWN}count_words", "dimension": "typo", "degree": 0.5, "aug_num": 1}
                | {"data": rows(folder, "reviews", text="a good one", label="positive")},
            ),
            (f"{folder / 'own.py'}:Own", served | {"data": asked}),
        ]
        outcomes = []
        for number, (suite, settings) in enumerate(suites):
            name = f"run-{number}"
            run = evalray.run(
                {"suite": suite, "executor": "inline", "output": folder / name, **settings}
            )
            outcomes.append(Outcome(name, "", suite, name, ["failed >= 0"], run))
    outcomes.append(Outcome("lost", "", "takedown", "lost", [], error="Cannot read Zebra 9.txt."))
    Audit(outcomes, [], folder).save()
    assert {suite for suite, _ in suites} >= set(SUITES)
    return folder


def said(*arguments):
    result = invoke("report", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def test_no_suite_shows_a_name(audit):
    for run in evalray.open_audit(audit).runs:
        assert SECRET in run.folder.report_path.read_text().lower()
    # The page's data is plain JSON, in which no letter is escaped.
    shown = said(audit, "--redact") + unescape((audit / "report-redacted.html").read_text())
    shown += said(audit, "--redact", "--json", "-o", audit / "tables.md")
    shown += (audit / "tables.md").read_text()
    assert re.findall(f".{{0,80}}{SECRET}.{{0,80}}", shown, re.IGNORECASE) == []


def test_every_suite_keeps_its_numbers(audit):
    for hidden in without_names(evalray.open_audit(audit).runs)[0]:
        again, saved = hidden.analysis.summarise(), hidden.original.summary
        assert (again["groups"], again["metrics"]) == (saved["groups"], saved["metrics"])


def named(folder, ids, copied=4):
    truths = passages(len(ids))
    return make_run(folder, {"none": copying(truths, copied)}, truths, ids=ids)


def ids_in(run, *others):
    write_report([run, *others], page := run.path.parent / "page.html", redact=True)
    return [sample["id"] for sample in embedded(page.read_text())["samples"]]


def test_the_owner_finds_a_sample_again_by_a_stand_in_that_lasts(tmp_path):
    run = named(tmp_path / "a", ["1984", "Emma", "It"], [3, 9, 5])
    exported = invoke("export", run.path, "--format", "stand-ins").stdout
    key = {row["stand_in"]: row["name"] for row in csv.DictReader(io.StringIO(exported))}
    assert key[ids_in(run)[0]] == "Emma"
    moved = evalray.open_run(shutil.copytree(run.path, tmp_path / "moved"))
    assert (
        ids_in(moved)
        == ids_in(run)
        == ids_in(named(tmp_path / "b", ["1984", "Emma", "It"], [3, 9, 5]))
    )


def test_two_runs_are_still_compared_row_by_row(tmp_path):
    ids = [f"Zebra {number}" for number in range(8)]
    runs = [named(tmp_path / name, ids, copied).path for name, copied in (("a", 4), ("b", 35))]
    shown = said(*runs, "--redact", "-o", page := tmp_path / "page.html") + page.read_text()
    compared = re.search('id="comparison".*id="finding"', shown, re.DOTALL)[0]
    assert re.search(r"work-\w{8}", compared)
    assert SECRET not in shown.lower()


def test_a_stand_in_depends_on_the_data_so_that_a_guess_cannot_be_checked(tmp_path):
    first, second = named(tmp_path / "a", ["Emma"]), named(tmp_path / "b", ["Emma", "It"])
    assert not dict(stand_ins_of(first)).keys() & dict(stand_ins_of(second)).keys()
    assert len(set(ids_in(first, second))) == 2


@pytest.mark.parametrize(("ids", "kept"), [(["0", "1"], 2), (["1", "1984"], 0), (["1", "It"], 0)])
def test_only_row_numbers_stay(tmp_path, ids, kept):
    assert len(set(ids_in(named(tmp_path / "run", ids))) & set(ids)) == kept


def test_two_names_never_share_a_stand_in(monkeypatch):
    monkeypatch.setattr("evalray.report.redaction._DIGITS", 1)
    stand_ins = StandIns()
    assert len({stand_ins.add(str(number), "row", b"") for number in range(500)}) == 500


def test_a_saved_sentence_loses_its_names_and_keeps_its_words(tmp_path):
    run = named(tmp_path / "run", ["It", "my book.txt"])
    content = json.loads(run.folder.manifest_path.read_text())
    content["input"]["warnings"] = ["It seems that 'It' repeats my book.txt."]
    run.folder.manifest_path.write_text(json.dumps(content))
    (hidden,), _ = without_names([evalray.open_run(run.path)])
    (warning,) = hidden.manifest.input["warnings"]
    assert re.fullmatch(r"It seems that 'work-\w{8}' repeats work-\w{8}\.", warning)


def test_the_input_is_still_safe_from_the_output(tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{}])
    run = make_run(tmp_path / "run", {"none": ["a"]}, ["a"], settings={"data": str(data)})
    with pytest.raises(InputError, match="keeps its data"):
        write_report(without_names([run])[0], data, redact=True)
