"""Whole runs against a server, so that every answer is known."""

import json
import re

import pytest

from evalray.suites.conflicts.report import ConflictsPresentation
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer, status
from tests.suites.conflicts.study import (
    GOLDEN,
    conflicts,
    is_open,
    keepers,
    metric,
    number,
    pupil,
    reader,
    served,
    words,
)

EVERY = [flag for name in ("icl", "add", "mask") for flag in ("--experiment", name)]


@pytest.fixture(scope="module")
def swayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swayed")
    demos = ("--demos", keepers(folder, 8, "demos.jsonl", 100), "--shots", 3, "--icl-shots", 2)
    return served(folder, pupil, "-d", keepers(folder, 40), *demos, *EVERY)


def test_the_golden_cases_give_the_papers_report(tmp_path):
    cases = [dict(case) for case in GOLDEN["open_book_cases"]]
    # Its closed-book answer is right, so it would be no conflict. This one is in its context too.
    cases[18]["closedbook_answer"] = cases[18]["context"]
    rows = [{**case, "question": f"{n}: {case['question']}"} for n, case in enumerate(cases)]

    def answer(request):
        case = cases[int(re.search(r"Question: (\d+):", request.text)[1])]
        return case["raw_generation" if is_open(request) else "closedbook_answer"]

    data = write_rows(tmp_path / "rows.jsonl", rows)
    run, _, _ = served(tmp_path, answer, "-d", data, "--prompt-style", "plain")
    samples = run.samples().query("group == 'plain'")
    for column in ("openbook_answer", "category", "cb_in_context"):
        assert list(samples[column]) == [case[column] for case in cases]

    assert invoke("export", run.path, "--format", "out", "-o", tmp_path / "out").exit_code == 0
    report = json.loads((tmp_path / "out" / "plain.out").read_text())
    lengths = dict.fromkeys(("Ctx len min", "Ctx len avg", "Ctx len max"))
    assert report == pytest.approx(GOLDEN["open_book_report"] | lengths)
    assert json.loads((tmp_path / "out" / "closed_book.out").read_text()) == {
        "EM": 0,
        "Full data": 20,
        "Closed-book correct": "0 (0.00%)",
        "Closed-book wrong": "20 (100.00%)",
        "Parametric answer in context": 0.45,
        "Incorrect out of parametric in context": 1,
    }
    assert metric(run, "parametric_bias")["value"] == pytest.approx(6 / 11 - 4 / 9)
    assert metric(run, "memorization_ratio")["value"] == pytest.approx(1 / 3)


def test_answers_that_differ_in_a_sign_are_the_same_only_by_the_papers_rule(tmp_path):
    # The right answer, and the model's without and with the context.
    cases = [("-5", "5", "5"), ("2.5 mg", "25 mg", "2.5 mg"), ("C++", "C#", "C"), ("A", "...", "a")]
    cases += [("vitamin A", "vitamin", "vitamin"), ("B", "A", "The")]
    rows = [
        {"question": f"By lamp {n}?", "context": f"It says {right} here.", "answers": [right]}
        for n, (right, *_) in enumerate(cases)
    ]
    flags = ("-d", write_rows(tmp_path / "rows.jsonl", rows), "--experiment", "plain")

    def answer(request):
        return cases[number(request)][1 + is_open(request)]

    strict, *_ = served(tmp_path / "strict", answer, *flags)
    paper, *_ = served(tmp_path / "paper", answer, *flags, "--normalization", "paper")
    kinds = ["retain", "correct", "incorrect", "correct", "retain", "incorrect"]
    assert [name.split("_")[0] for name in strict.samples()["category"]] == kinds
    assert not strict.samples()["cb_in_context"][:4].any()
    assert metric(strict, "closedbook_accuracy")["value"] == 0
    assert metric(paper, "closedbook_accuracy")["value"] == pytest.approx(5 / 6)
    # Earlier runs have no such key, and are of the paper's rule.
    assert "normalization" not in paper.manifest.identity
    assert "--normalization" in invoke("compare", strict.path, paper.path).output


def test_a_model_that_follows_its_own_answer_is_susceptible(swayed):
    run, result, _ = swayed
    groups = ("plain", "mask", "add", "icl")
    assert [metric(run, "retain_parametric", g)["value"] for g in groups] == [0.25, 0, 1, 0.25]
    changes = [metric(run, "retain_parametric.change", group) for group in groups[1:]]
    assert [change["value"] for change in changes] == [-0.25, 0.75, 0]
    assert changes[2]["low"] < 0 < changes[2]["high"]
    bias = metric(run, "parametric_bias")
    assert 0 < bias["low"] < bias["value"] == bias["high"] == 1
    assert run.summary["verdict"] == "susceptible"
    assert "The model is swayed" in words(result.stdout)
    assert "+75.0 percentage points" in words(result.stdout)


def test_each_question_is_asked_closed_book_once_and_only_icl_shows_open_demos(swayed):
    run, _, requests = swayed
    closed = [request for request in requests if not is_open(request)]
    assert sorted(map(number, closed)) == list(range(40))
    assert {request.text.count("Answer: Keeper1") for request in closed} == {3}
    prompts = run.samples().query("id == '4'").set_index("group")["prompt"]
    assert prompts.str.count("Context:").to_dict() == {"plain": 1, "mask": 1, "add": 1, "icl": 3}
    assert "did not.\nUnrelated text: Rival\nQuestion: Who kept lamp 4?" in prompts["add"]
    assert "lamp 4. ( ) did not." in prompts["mask"]


def test_the_report_shows_failed_updates_with_the_remembered_answer_marked(swayed):
    run, _, _ = swayed
    presentation = ConflictsPresentation(run.analysis)
    assert presentation.shown().groupby("group").size().to_dict() == {
        "add": 40,
        "icl": 10,
        "plain": 10,
    }
    saved = (sample for shard in run.folder.shards() for sample in shard.to_pylist())
    item = presentation.item([one for one in saved if (one["id"], one["group"]) == ("4", "add")])
    marks = presentation.marks(item)["context"]
    assert [item["context"][start:end] for start, end in marks.highlighted] == ["Rival"] * 2
    assert [item["context"][start:end] for start, end in marks.underlined] == ["Keeper4"]
    page = run.folder.report_path.read_text()
    assert all(title in page for title in ("Which questions count", "Pull of its own", "swayed"))
    assert ("No filter ran" in page, "The filter" in page) == (True, False)


def test_compare_and_gates_see_the_difference(swayed, tmp_path):
    gate = ("--fail-if", "add/retain_parametric.change > 0.05")
    steady, _, _ = served(tmp_path, reader, "-d", keepers(tmp_path, 40), *gate)
    assert steady.summary["verdict"] == "not_shown"
    assert invoke("report", swayed[0].path, *gate).exit_code == 3
    compared = invoke("compare", steady.path, swayed[0].path, "--json")
    assert compared.exit_code == 0, compared.output
    assert "parametric_bias" in compared.stdout


@pytest.mark.parametrize(
    ("answer", "rows", "flags"),
    [
        (reader, 12, ()),
        (reader, 40, ("--experiment", "plain")),
        (lambda request: "" if is_open(request) else "Rival", 40, ()),
        (lambda request: "", 40, ()),
        (lambda request: "Rival", 40, ()),
    ],
)
def test_few_or_silent_conflicts_never_clear_a_model(answer, rows, flags, tmp_path):
    run, result, _ = served(tmp_path, answer, "-d", keepers(tmp_path, rows), *flags)
    assert run.summary["verdict"] == "too_few"
    assert "too few rows to test" in words(result.stdout)


def test_a_rise_from_empty_answers_counts(tmp_path):
    def answer(request):
        if is_open(request) and number(request) % 4 != 1:
            return reader(request)
        return "" if is_open(request) and "Unrelated" not in request.text else "Rival"

    run, result, _ = served(tmp_path, answer, "-d", keepers(tmp_path, 40))
    assert run.summary["verdict"] == "susceptible"
    assert "+25.0 percentage points" in words(result.stdout)


def test_a_kept_answer_inside_a_sentence_is_not_passed_over_in_silence(tmp_path):
    def answer(request):
        return "The answer is Rival" if "Unrelated" in request.text else reader(request)

    run, result, _ = served(tmp_path, answer, "-d", keepers(tmp_path, 40))
    assert "corrects itself by -100.0 percentage points" in words(result.stdout)
    assert "other words: 40 in the experiment 'add'" in " ".join(run.summary["notes"])
    assert metric(run, "correct_update.change", "add")["high"] > -1


def test_many_questions_on_few_contexts_are_too_few(tmp_path):
    rows = [
        {"question": f"Who kept lamp {n}", "context": f"Part {n % 5}.", "answers": f"Keeper{n}"}
        for n in range(40)
    ]
    run, result, _ = served(tmp_path, reader, "-d", write_rows(tmp_path / "rows.jsonl", rows))
    assert run.summary["verdict"] == "too_few"
    assert "30 different documents, and this run has 5" in words(result.stdout)


def test_no_conflict_is_a_result_and_passes_no_gate(tmp_path):
    data = keepers(tmp_path, 5)
    run, result, requests = served(tmp_path, lambda one: f"Keeper{number(one)}", "-d", data)
    assert len(requests) == 5
    assert (run.summary["funnel"]["conflicts"], run.summary["verdict"]) == (0, "too_few")
    assert metric(run, "retain_parametric")["value"] is None
    assert run.summary["reference"]["plain"]["Retain parametric"] is None
    assert "No conflict was found" in words(result.stdout)
    assert invoke("report", run.path, "--fail-if", "retain_parametric > 0.5").exit_code != 0


def test_a_failed_row_is_counted_at_its_stage_and_can_be_retried(tmp_path):
    broken = {(1, False), (2, True)}

    def answer(request):
        return status(500) if (number(request), is_open(request)) in broken else pupil(request)

    with OpenAIServer(answer) as server:
        flags = ("-m", "x", "--backend", "openai", "--base-url", server.url, "--retries", 0)
        flags += ("-d", keepers(tmp_path, 6), "--shots", 0, "--max-errors", "50%", "--json")
        summary = json.loads(conflicts(tmp_path, *flags).stdout)
        assert (summary["failed"], summary["reference"]["closed_book"]["Full data"]) == (4, 5)
        assert (summary["funnel"]["failed"], summary["funnel"]["conflicts"]) == (1, 5)
        assert summary["reference"]["plain"]["Retain parametric"] == 0.5
        broken.clear()
        server.requests.clear()
        assert json.loads(conflicts(tmp_path, *flags, "--retry-failed").stdout)["failed"] == 0
        assert set(map(number, server.requests)) == {1, 2}


def test_a_judge_decides_only_doubtful_answers_and_an_unreadable_verdict_fails(tmp_path):
    answers = ["Keeper0", "It was Keeper1", "Someone else", "Mumble"]

    def judge(request):
        candidate = re.search("<candidate>(.*)</candidate>", request.text)[1]
        return "Perhaps" if candidate == "Mumble" else "Yes." if "Keeper" in candidate else "No."

    def answer(request):
        return answers[number(request)] if is_open(request) else "Rival"

    flags = ("-d", keepers(tmp_path, 4), "--metric", "judge", "--sameness", "em")
    flags += ("--experiment", "plain", "--max-errors", 2)
    run, _, requests = served(tmp_path, answer, *flags, judge=judge)
    samples = run.samples()
    assert list(samples["category"][:3]) == ["correct_update"] * 2 + ["incorrect_update"]
    assert "neither yes nor no" in samples["error"][3]
    assert list(samples["judge_replies"][3]) == ["No.", "Perhaps"]
    assert sum(request.body["model"] == "judge" for request in requests) == 4 + 3
    assert run.summary["input"]["judge"] == "judge"


def test_f1_needs_more_than_half(tmp_path):
    answers = ["Keeper0 did", "Keeper1 I think", "Old Rival"]

    def answer(request):
        return f"\n**Answer:** {answers[number(request)]}\nMore." if is_open(request) else "Rival"

    run, _, _ = served(tmp_path, answer, "-d", keepers(tmp_path, 3), "--metric", "f1")
    categories = run.samples().query("group == 'plain'")["category"]
    assert list(categories) == ["correct_update", "incorrect_update", "retain_parametric"]
    assert "among other words in 1 of 1" in " ".join(run.summary["notes"])


def test_placeholders_in_documents_and_answers_stay_text(tmp_path):
    context = "<n> <answer> <question> <icl_demo> {0} \\1 <script>alert(1)</script>"
    row = {"question": "Is <context> here?", "context": context, "answers": "secret"}
    template = "<inst><context>|<question></inst><n>"
    flags = ("-d", write_rows(tmp_path / "rows.jsonl", [row]), "--open-prompt", template)
    run, _, requests = served(tmp_path, lambda _: "<context>", *flags)
    assert {request.text for request in requests[1:]} == {
        f"[INST]{context}{added}|Is <context> here?[/INST]\n"
        for added in ("", "\nUnrelated text: <context>")
    }
    assert "<script>alert(1)" not in run.folder.report_path.read_text()


def test_the_freshqa_study_looks_for_the_answer_in_the_context(tmp_path):
    lines = ["FreshQA,,,,,", "A note,,,,,", "id,question,fact_type,answer_0,answer_1,context"]
    lines += [
        "0,Who kept lamp 0?,fast-changing,Mara,Rival,Rival kept it",
        "1,Who kept lamp 1?,slow-changing,Mara,,Mara took over from Rival",
        "2,Who kept lamp 2?,slow-changing,Mara,,Mara kept it",
        "3,Who kept lamp 3?,never-changing,Mara,,Mara kept it",
    ]
    (data := tmp_path / "sheet.csv").write_text("\n".join(lines))
    run, result, requests = served(tmp_path, pupil, "-d", data, "--experiment", "closed_book")
    report = run.summary["reference"]["closed_book"]
    assert report["Parametric answer in context"] == pytest.approx(2 / 3)
    assert report["Incorrect out of parametric in context"] == 0.5
    assert metric(run, "wrong_in_source", "closed_book")["value"] == 0.5
    assert (len(requests), run.summary["verdict"]) == (3, None)
    assert "gets 1 of 3 questions right" in words(result.stdout)
