"""Charts, joined samples, derived groups and statistics, as any suite may use them."""

import json
import re

import numpy as np
import pytest

from evalray.errors import InputError
from evalray.report.compare import compare_runs
from evalray.report.gates import check_gates, parse_gates
from evalray.report.html import write_report
from evalray.report.html.charts import interval_axis, sketch
from evalray.report.markdown import markdown_summary
from evalray.suites.analysis import Artifact
from evalray.suites.charts import Curves, Line, Panel, Scale, Table
from tests.report import quiz
from tests.report.commands import evalray
from tests.report.quiz import MARKUP, QuizPresentation, quiz_run, risks


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        quiz.register(patch)
        yield


@pytest.fixture(scope="module")
def sharp(tmp_path_factory, registered):
    judged = risks(30, 0.5)
    judged[3, 1] = np.nan
    return quiz_run(tmp_path_factory.mktemp("sharp"), {"nli": judged, "ngram": risks(30, 0.1, 1)})


@pytest.fixture(scope="module")
def blunt(tmp_path_factory, registered):
    groups = {"nli": risks(30, 0.1, 2), "ngram": risks(30, 0.1, 1)}
    return quiz_run(tmp_path_factory.mktemp("blunt"), groups)


def page_of(tmp_path, *runs, **options):
    write_report(runs, tmp_path / "page.html", **options)
    return (tmp_path / "page.html").read_text()


def data_of(page):
    return json.loads(re.search(r'id="sample-data">(.*?)</script>', page)[1])


def test_a_summary_has_each_group_s_own_metrics_and_counts_saved_samples_once(sharp):
    summary = sharp.summary
    values = {(m["group"], m["name"]): m for m in summary["metrics"]}
    assert {name for group, name in values if group == "all"} == {"final"}
    assert {name for group, name in values if group == "ngram"} == {"gap", "risk"}
    assert (summary["finished"], summary["rows"], summary["failed"]) == (True, 180, 1)
    table, gap = risks(30, 0.1, 1), values["ngram", "gap"]
    assert gap["value"] == pytest.approx(table[:, 0].mean() - table[:, 1:].mean())
    assert gap["low"] < gap["value"] < gap["high"]


@pytest.mark.parametrize(
    ("gate", "passed", "reason"),
    [
        ("gap < 0", True, "0.495 for the scorer 'nli' and"),
        ("gap < 0.3", False, "for the scorer 'ngram', below the minimum"),
        ("final > 0.9", True, "for the scorer 'all', within"),
        ("all/final > 0.1", False, "for the scorer 'all', above"),
        ("all/gap < 0", False, "The group 'all' has no metric 'gap'"),
    ],
)
def test_a_gate_applies_to_the_groups_that_have_its_metric(sharp, gate, passed, reason):
    (result,) = check_gates(parse_gates([gate]), [sharp])
    assert result.passed == passed
    assert reason in result.reason


def test_a_statistic_is_compared_over_the_rows_that_count_on_both_sides(sharp, blunt):
    comparison = compare_runs(sharp, blunt)
    changes = {(g.label, c.metric.name): c for g in comparison.groups for c in g.changes}
    gap, table = changes["nli", "gap"], risks(30, 0.1, 2)
    table[3, 1] = np.nan
    assert gap.mean_b == pytest.approx(table[:, 0].mean() - np.nanmean(table[:, 1:]))
    assert (gap.verdict, gap.pairs, gap.documents) == ("worse", 89, 30)
    assert gap.low < gap.mean_b - gap.mean_a < gap.high < 0
    same = changes["ngram", "gap"]
    assert (same.difference, same.p_value, same.verdict) == (0, 1, None)
    assert [name for group, name in changes if group == "all"] == ["final"]
    assert {row.metric for row in comparison.changed_rows} == {"risk"}


def test_groups_of_different_scales_or_metrics_are_not_set_against_each_other(sharp):
    comparison = compare_runs(f"{sharp.path}:nli", f"{sharp.path}:ngram")
    assert [change.metric.name for change in comparison.groups[0].changes] == ["gap"]
    assert "Left out risk" in comparison.notes[0]
    with pytest.raises(InputError, match="no metric in common"):
        compare_runs(f"{sharp.path}:nli", f"{sharp.path}:all")


def test_sixty_groups_take_a_line_each(tmp_path):
    run = quiz_run(tmp_path / "a", {f"typo@{n / 100}": risks(2, 0.2, n)[:1] for n in range(60)})
    lines = evalray("report", run.path).stdout.splitlines()
    assert sum(line.startswith("typo@") for line in lines) == 60
    assert max(len(line) for line in lines if str(run.path) not in line) <= 80
    assert "n/a" not in next(line for line in lines if line.startswith("all")).split()[1]
    (result,) = check_gates(parse_gates(["risk > 1"]), [run])
    assert result.reason == "Risk: from 0.117 to 0.404 in 60 groups, within the limit of 1."
    compared = evalray("compare", run.path, run.path).stdout
    assert compared.count("B - A") == 3
    assert len(compared.splitlines()) < 180
    page = (run.path / "report.html").read_text()
    assert page.count('<table class="numbers">') == 1
    assert "<summary>60 groups, from" in page


def test_a_suite_s_own_tables_fold_to_the_screen_and_end_with_its_finding(sharp, monkeypatch):
    degrees = [f"degree {n / 10}" for n in range(9)]
    table = Table("By degree", "", ["dimension", *degrees], [["[b]typo|", *["0.500"] * 9]])
    monkeypatch.setattr(QuizPresentation, "overview", lambda _: [table])
    printed = evalray("report", sharp.path).stdout
    assert printed.count("[b]typo|") == 2
    assert printed.count("0.500") == 9
    for text in (printed, markdown_summary(sharp)):
        assert "Some sentences are risky." in text
        assert "180 sentences: 1 failed." in text
    assert r"| \[b\]typo\| | 0.500 |" in markdown_summary(sharp)


def test_every_chart_is_drawn_with_its_numbers_and_text_stays_text(sharp, tmp_path):
    page = page_of(tmp_path, sharp)
    assert MARKUP not in page
    assert not re.search(r"\bnan\b|None", page.partition("<body>")[2][:40000])
    for text in ("worst at 0.3: 0.3", "Wrong: 150 of 200", "retained <b>5.0%", "+0.020 to +0.120"):
        assert text in page
    assert 'class="tone bad" x="70.0%" width="5.0%"' in page


def test_runs_share_a_chart_s_heading(sharp, blunt, tmp_path):
    page = page_of(tmp_path, sharp, blunt)
    assert page.count("<h2>Funnel</h2>") == 1
    assert page.count("Wrong: 150 of 200") == 2


def test_a_line_breaks_at_gaps_and_keeps_its_spike_when_thinned(sharp):
    degrees, precision, *_, bias, _ = QuizPresentation(sharp.analysis).charts()
    (_, (average, _)), *_ = sketch(degrees, [degrees]).panels
    assert average.path.count("M") == 2
    assert len(average.dots) == 3
    ((_, (spiky,)),) = sketch(precision, [precision]).panels
    assert spiky.path.count("L") < 1000
    assert " 100.00" in spiky.path
    assert not spiky.dots
    axis = interval_axis([bias])
    assert -0.1 < axis.low <= -0.03
    assert 0.12 <= axis.high <= 0.2
    assert 0 in axis.ticks


@pytest.mark.parametrize("seed", range(20))
def test_a_free_axis_holds_every_value_with_a_few_ticks(seed):
    random = np.random.default_rng(seed)
    values = random.normal(random.normal(), 1, seed % 4) * 10.0 ** random.integers(-4, 6)
    chart = Curves("", "", Scale(""), Scale(""), [Panel("", [Line("", values, values)])])
    axis = sketch(chart, [chart]).x
    assert all(axis.low <= value <= axis.high for value in values)
    assert 2 <= len(axis.ticks) <= 7


def test_an_answer_s_sentences_are_one_item(sharp, tmp_path):
    data = data_of(page_of(tmp_path, sharp))
    assert len(data["samples"]) == 60
    item = next(one for one in data["samples"] if (one["id"], one["group"]) == ("3", 0))
    cell, expected = item["cells"]["text"], risks(30, 0.5)[3]
    text = data["strings"][cell["text"]]
    assert text[slice(*cell["shaded"][2]["span"])] == "😀 Claim 2 of answer 3."
    assert [shade["level"] for shade in cell["shaded"]] == [expected[0], None, expected[2]]
    assert item["values"] == [pytest.approx(expected[::2].mean())]
    assert item["flags"] == ["failed"]
    assert data["strings"][item["cells"]["error"]["text"]] == "The judge was silent."
    assert sum(text.startswith("Secret") for text in data["strings"]) == 3


def test_redacting_keeps_only_where_the_shades_lie(sharp, tmp_path):
    page = page_of(tmp_path, sharp, redact=True)
    assert not re.search("Secret|Claim|silent", page)
    assert set(data_of(page)["samples"][0]["cells"]["text"]["shaded"][0]) == {"span", "level"}


def test_only_the_chosen_samples_are_shown_and_there_may_be_none(sharp, tmp_path, monkeypatch):
    frame = sharp.analysis.measurements
    monkeypatch.setattr(QuizPresentation, "shown", lambda _: frame[frame["answer"] == "7"])
    assert [one["id"] for one in data_of(page_of(tmp_path, sharp))["samples"]] == ["7", "7"]
    monkeypatch.setattr(QuizPresentation, "shown", lambda _: frame.iloc[:0])
    assert '<h2>Answers</h2><p class="caption">There are none.' in page_of(tmp_path, sharp)


def test_comparisons_that_are_made_together_share_the_chance_of_a_false_alarm(sharp, blunt):
    alone, shared = (compare_runs(sharp, blunt, among=n).groups[0].changes[0] for n in (1, 5))
    assert shared.corrected_p == pytest.approx(5 * alone.corrected_p, abs=0)


def test_a_lone_artifact_goes_into_a_folder_or_a_file_of_its_kind(sharp, tmp_path, monkeypatch):
    artifact = Artifact("train.jsonl", lambda path: path.write_text("{}"))
    monkeypatch.setattr(quiz.QuizAnalysis, "layouts", {"train": lambda *_: [artifact]})
    for output, written in (("out", "out/train.jsonl"), ("mine.jsonl", "mine.jsonl")):
        evalray("export", sharp.path, "--format", "train", "-o", tmp_path / output)
        assert (tmp_path / written).read_text() == "{}"
    evalray("export", sharp.path, "--format", "train", "-o", tmp_path / "wrong.csv", code=2)


def test_a_long_name_takes_a_line_of_its_own_rather_than_split_a_table(sharp, monkeypatch):
    rows = [[name, "0.500", "0.250 to 0.750", "0.250 to 0.750"] for name in ("acc", "task" * 15)]
    table = Table("Scores", "", ["metric", "score", "first", "second"], rows)
    monkeypatch.setattr(QuizPresentation, "overview", lambda _: [table])
    assert evalray("report", sharp.path).stdout.count("task" * 15 + "\n") == 1
