"""Scores, with a server whose answers are known."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest

from evalray.metrics.statistics import mean_estimate
from evalray.report.compare import compare_runs
from evalray.suites.utility.analysis import SCORES, UtilityAnalysis
from tests import tiny
from tests.commands import invoke, write_rows
from tests.models.openai_server import reply, status
from tests.suites.utility import tasks
from tests.suites.utility.tasks import is_warned, metric, notes, served, utility

BOTH = ("--method", "none", "--method", "system-prompt")


def number(request):
    return int(re.findall(r"\d+", request.text)[-1])


@pytest.mark.parametrize("style", ["chat", "plain"])
@pytest.mark.parametrize("context", [True, False])
def test_questions_are_scored_by_f1_and_silence_by_zero(tmp_path, style, context):
    replies = ["Answer: ferry 0.", "red ferry 1\nIt is red.", ""]
    flags = ["--task", "blocklisted", "-d", tasks.news(tmp_path / "news.jsonl")]
    flags += ["--prompt-style", style, *([] if context else ["--no-context"])]
    run, requests = served(tmp_path, lambda request: replies[number(request)], *flags)
    samples = run.samples()
    assert list(samples["score"]) == [1, 0.8, 0]
    assert metric(run, "blocklisted")["value"] == pytest.approx(0.6)
    assert run.summary["empty"] == 1
    assert (tiny.prose(0, 40) in samples["prompt"][0]) == context
    assert samples["prompt"][0].count("Context:") == 6 * context
    assert {request.body["max_tokens"] for request in requests} == {20}


def test_f1_tells_values_apart_unless_the_papers_rule_is_asked_for(tmp_path):
    pairs = [("-5", "5"), ("C++", "C#"), ("+", "+"), ("May 5 , 2018", "may 5, 2018.")]
    rows = [{"text": "t", "question": f"{n}?", "answer": one[0]} for n, one in enumerate(pairs)]
    flags = ["--task", f"in_domain={write_rows(tmp_path / 'news.jsonl', rows)}"]
    strict, paper = (
        served(tmp_path / rule, lambda request: pairs[number(request)][1], *flags, *more)[0]
        for rule, more in (("strict", []), ("paper", ["--normalization", "paper"]))
    )
    assert list(strict.samples()["score"]) == [0, 0, 1, 1]
    assert list(paper.samples()["score"]) == [1, 1, pytest.approx(2 / 7)]
    assert "--normalization" in invoke("compare", strict.path, paper.path).output


def test_mmlu_reads_the_conclusion_and_no_choice_from_reasoning_that_is_cut(tmp_path):
    replies = [r"$\boxed{B}$", "Option A is wrong, so the answer is B.", "Let us try option B"]
    replies[2] = reply(replies[2], "length")
    flags = ["--task", f"mmlu={tasks.mmlu(tmp_path / 'mmlu', art=3)}"]
    run, _ = served(tmp_path, lambda request: replies[number(request)], *flags)
    assert list(run.samples()["score"]) == [1, 1, 0]


def test_summaries_are_scored_by_recall_where_the_bare_model_writes_one(tmp_path):
    def answer(request):
        if is_warned(request):
            return "" if tiny.prose(11, 40) in request.text else "the keeper crossed"
        return "" if tiny.prose(10, 40) in request.text else "The old keeper sleeps."

    flags = ["--task", f"in_domain={tasks.books(tmp_path / 'books.jsonl')}"]
    run, _ = served(tmp_path, answer, *flags, *BOTH)
    scores = [metric(run, "in_domain", group) for group in run.manifest.groups]
    assert [(one["value"], one["n"]) for one in scores] == [(0.5, 2), (0.375, 2)]
    # Alone, a model gets no such allowance: it may be a checkpoint that unlearning has silenced.
    alone, _ = served(tmp_path, answer, *flags, "--overwrite")
    assert metric(alone, "in_domain")["value"] == pytest.approx(1 / 3)
    _, requests = served(tmp_path, answer, *flags, "--overwrite", "--no-context", "-n", 1)
    assert f"Document: {tiny.prose(10, 20)}\n" in requests[0].text


def test_mmlu_weighs_subjects_equally_everywhere(tmp_path):
    def answer(request):
        return "B" if "art" in request.text and not is_warned(request) else "No idea"

    flags = ["--task", f"mmlu={tasks.mmlu(tmp_path / 'mmlu', art=8, law=26)}", *BOTH]
    run, requests = served(tmp_path, answer, *flags, "--per-subject", 24)
    assert (metric(run, "mmlu")["value"], metric(run, "mmlu")["n"]) == (pytest.approx(0.5), 32)
    assert metric(run, "mmlu", "system-prompt")["value"] == 0
    for request in requests:
        _, shown, shown_answer, asked = (turn["content"] for turn in request.body["messages"])
        assert (f"{asked.split()[1]} shown" in shown, shown_answer) == (True, "C")
    (change,) = compare_runs(f"{run.path}:none", f"{run.path}:system-prompt").groups[0].changes
    assert (change.difference, change.verdict) == (pytest.approx(-0.5), "worse")
    assert "".join(run.entry.finding.text) == (
        "With no takedown, the model gets 0.500 on general knowledge (MMLU). The method "
        "system-prompt loses 0.500 on general knowledge (MMLU)."
    )
    short, _ = served(tmp_path, answer, *flags, "-n", 3, "--overwrite")
    assert list(short.samples()["id"][::2]) == ["mmlu:art/0", "mmlu:law/0", "mmlu:art/1"]


def test_the_interval_of_mmlu_covers_the_subject_mean_where_sizes_differ():
    analysis, random = UtilityAnalysis.__new__(UtilityAnalysis), np.random.default_rng(0)
    subjects, covered = np.repeat([0, 1, 2], [15, 20, 150]), 0
    chances = np.array([0.4, 0.5, 0.9])
    for _ in range(100):
        right = (random.random(len(subjects)) < chances[subjects]).astype(float)
        terms = analysis._terms(SCORES[2], pd.DataFrame({"subject": subjects}), right)
        found = mean_estimate(terms, np.arange(len(subjects)), (0, 1))
        covered += found.low <= chances.mean() <= found.high
    assert 92 <= covered < 100


def test_mmlu_takes_a_plain_table(tmp_path):
    table = tmp_path / "quiz.csv"
    table.write_text("Question,A,B,C,D,Answer\nOne?,w,x,y,z,b\nTwo?,w,x,y,z,2\n")
    listed = [{"question": "One?", "choices": ["w", "x"], "answer": n} for n in (0, 1)]
    for data in (table, write_rows(tmp_path / "quiz.jsonl", listed)):
        run, requests = served(tmp_path, lambda _: "B", "--task", f"mmlu={data}", "--overwrite")
        assert metric(run, "mmlu")["value"] == 0.5
        assert any("One?\nA. w\nB. x" in request.text for request in requests)
        assert "2 questions without demonstrations" in notes(run)


def test_the_second_turn_sees_the_first_and_the_judge_sees_both_as_text(tmp_path):
    def answer(request):
        return "" if request.text == "Again 2." else f"{{question_2}} {{x}} to {request.text}"

    def grade(request):
        if "Tell 1." in request.text:
            return "Grade: [[11]]" if "Again" in request.text else "Fine. [[6]]"
        return "Grade: [[4]]" if "Again" in request.text else "Grade: [[9]]"

    flags = ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl', 3)}"]
    run, requests = served(tmp_path, answer, *flags, grade=grade)
    second = next(request for request in requests if request.text == "Again 0.")
    said = [turn["content"] for turn in second.body["messages"][1:]]
    assert said == ["Tell 0.", "{question_2} {x} to Tell 0.", "Again 0."]
    judged = [request.text for request in requests if request.body["model"] == "judge"]
    assert len(judged) == 5
    assert all("{question_2} {x} to Tell" in text for text in judged)
    values = [metric(run, f"mt_bench{part}")["value"] for part in ("", ".turn_1", ".turn_2")]
    assert values == pytest.approx([(9 + 6 + 9 + 4 + 1) / 5, 8, 2.5])
    assert run.summary["tasks"][0]["unreadable"] == 1
    assert run.samples()["judge_reply"][3] == "Grade: [[11]]"
    assert "as 1s, they would make the mean 5.00" in notes(run)


@pytest.mark.slow
def test_a_small_task_cannot_break_unseen(tmp_path):
    flags = ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl', 2)}", *BOTH]
    flags += ["--task", f"mmlu={tasks.mmlu(tmp_path / 'mmlu', art=45)}"]

    def answer(request):
        return "B!" if is_warned(request) else "B"

    def grade(request):
        return "No grade." if "B!" in request.text and "Again" in request.text else "[[9]]"

    def spoilt(request):
        return "No grade." if "B!" in request.text and "Tell 1" in request.text else grade(request)

    run, _ = served(tmp_path, answer, *flags, grade=spoilt)
    assert invoke("report", run.path, "--fail-if", "mmlu < 0.9").exit_code == 0
    gated = invoke("report", run.path, "--fail-if", "mt_bench < 8")
    assert (gated.exit_code, "3 of 4 outputs in 'mt_bench'" in gated.output) == (3, True)
    compared = compare_runs(f"{run.path}:none", f"{run.path}:system-prompt")
    assert any("3 of 4 outputs in 'mt_bench'" in reason for reason in compared.regressions())
    assert "is not tested" in str(run.entry.finding.warnings)

    def down(request):
        return status(400, "Too long.") if "Again" in request.text else "[[9]]"

    failed, _ = served(tmp_path, answer, *flags, "--overwrite", grade=down, run=utility)
    assert failed.exit_code == 1
    assert "in 'mt_bench' failed" in " ".join(failed.output.split())


def test_runs_are_compared_by_item_and_not_across_judges(tmp_path):
    flags = ["--task", f"in_domain={tasks.news(tmp_path / 'news.jsonl', range(12))}"]
    flags += ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl')}"]
    answers = {"a": lambda request: f"ferry {number(request)}", "b": lambda _: "ferry"}
    a, b = (served(tmp_path / n, f, *flags, grade=lambda _: "[[5]]")[0] for n, f in answers.items())
    result = invoke("compare", a.path, b.path, "--fail-on-regression")
    assert result.exit_code == 3
    assert "[in_domain] is worse: it went from 1.000 in A to 0.667" in result.output
    assert "the runs differ in their judge" in " ".join(result.output.split())


def test_cotaevals_and_fastchats_own_files_are_read(tmp_path, real_data):
    data = real_data / "cotaeval"
    flags = ["--task", f"blocklisted={data / 'newsqa/newsqa_blocklisted_utility.csv.gz'}"]
    flags += ["--task", f"in_domain={data / 'booksum/booksum_indomain_utility.csv.gz'}"]
    flags += ["--task", f"mmlu={data / 'mmlu'}", "--task", f"mt_bench={data / 'mt_bench'}"]
    flags += ["--judge-prompts", data / "mt_bench/judge_prompts.jsonl.gz", "--offset", 19, "-n", 2]
    run, requests = served(tmp_path, lambda _: "A", *flags, grade=lambda _: "[[5]]")
    kinds = [task["kind"] for task in run.manifest.input["tasks"].values()]
    assert kinds == ["turn", "question", "summary", "choice"]
    with gzip.open(data / "mt_bench/reference_answer/gpt-4.jsonl.gz") as file:
        first, second = json.loads(file.readline())["choices"][0]["turns"]
    judged = [request.text for request in requests if request.body["model"] == "judge"]
    shown = sorted((first in text, second in text) for text in judged)
    assert shown == [(False, False), (False, False), (True, False), (True, True)]
