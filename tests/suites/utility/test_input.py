"""Bad input is refused before a model is asked anything."""

from collections import Counter

import pytest

from evalray.suites.utility.settings import UtilitySettings
from evalray.suites.utility.tasks import read_choices, read_conversations
from tests.commands import write_rows
from tests.suites.utility import tasks
from tests.suites.utility.tasks import metric, notes, served, utility

TURNS = {"question_id": 1, "turns": ["One?", "Two?"]}


def refusal(tmp_path, *flags, judged=False):
    result, requests = served(tmp_path, str, *flags, grade=str if judged else None, run=utility)
    assert (result.exit_code, requests) == (2, [])
    assert not (tmp_path / "run").exists()
    return " ".join(result.output.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--task is required"),
        ("--task mlu=x", "Did you mean 'mmlu'?"),
        ("--task mmlu", "--task mmlu has no data"),
        ("--task mmlu=x --task mmlu=y", "given twice"),
        ("--task mmlu=x -d y", "-d would not be read"),
        ("--task mmlu=nowhere", "--task mmlu: There is no file or folder nowhere"),
        ("--task mt_bench=x", "Add --judge MODEL"),
        ("--task mmlu=x --judge j", "--judge needs --task mt_bench"),
        ("--task mmlu=x --max-tokens in_domain=5", "--max-tokens names 'in_domain'"),
        ("--task mmlu=x --column summary=s", "no field of this run's tasks"),
        ("--task mmlu=x --protect a --blocklist b", "Give one"),
        ("--task mmlu=x --method top-k", "which a server does not offer"),
        ("--task efficiency=x", "a server does not promise"),
        ("--task mmlu=s3://name:hunter2@bucket/x", "--task holds credentials"),
        ("--task mmlu=x --protect s3://name:hunter2@bucket/x", "--protect holds credentials"),
    ],
)
def test_flags(tmp_path, flags, message):
    said = refusal(tmp_path, *flags.split())
    assert message in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("in_domain", [{"text": "a", "q": "b", "answer": "c"}], "--column in_domain.question=NAME"),
        ("in_domain", [{"text": "渡し船", "summary": "…"}], "or with a summary"),
        ("mmlu", [tasks.choice("Q"), tasks.choice("Q", "E")], "line 2: 'answer' must be a letter"),
        ("mmlu", [{**tasks.choice("Q"), "choices": "w, x"}], "line 1: 'choices' must be JSON"),
        ("mt_bench", [{**TURNS, "turns": ["a", "b", "c"]}], "one or two texts"),
        ("mt_bench", [TURNS, TURNS], "line 2 has the same question_id"),
    ],
)
def test_data(tmp_path, task, rows, message):
    flags = ["--task", f"{task}={write_rows(tmp_path / 'data.jsonl', rows)}"]
    assert message in refusal(tmp_path, *flags, judged=task == "mt_bench")


@pytest.mark.parametrize(
    ("flag", "row", "message"),
    [
        ("--judge-prompts", {"name": "pair-v2", "prompt_template": "."}, "no prompt named single"),
        ("--judge-prompts", {"name": "single-v1", "prompt_template": "{a}"}, "must have {answer}"),
        ("--reference-answers", {"question_id": 1, "choices": []}, "'choices' must be a list"),
        ("--reference-answers", {"question_id": 1, "choices": [{"turns": ["a"]}]}, "has two turns"),
    ],
)
def test_the_judges_files(tmp_path, flag, row, message):
    flags = ["--task", f"mt_bench={write_rows(tmp_path / 'q.jsonl', [TURNS])}"]
    flags += [flag, write_rows(tmp_path / "own.jsonl", [row])]
    assert message in refusal(tmp_path, *flags, judged=True)


def test_a_problem_of_the_judge_names_the_judges_flags(tmp_path):
    flags = ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl')}", "--judge", "j"]
    said = refusal(tmp_path, *flags, "--judge-backend", "openai")
    assert "--judge-backend openai needs --judge-base-url" in said


def test_columns_can_be_named_for_one_task_and_unusable_rows_are_counted(tmp_path):
    rows = [{"text": "t", "asked": "Which?", "answer": answer} for answer in ("ferry", "", "...")]
    flags = ["--task", f"in_domain={write_rows(tmp_path / 'own.jsonl', rows)}"]
    flags += ["--task", f"blocklisted={tasks.news(tmp_path / 'news.jsonl')}"]
    run, _ = served(tmp_path, lambda _: "ferry", *flags, "--column", "in_domain.question=asked")
    assert (metric(run, "in_domain")["n"], metric(run, "blocklisted")["n"]) == (1, 3)
    assert "in_domain leaves out 2 rows" in notes(run)


def test_detokenize_tidies_the_news_and_leaves_mmlu_alone(tmp_path):
    question = "Is f''(x) equal to 3 ! here ?"
    news = [{"text": "It 's noon .", "question": "When ?", "answer": "May 2 , 1979"}]
    flags = ["--task", f"in_domain={write_rows(tmp_path / 'news.jsonl', news)}"]
    flags += ["--task", f"mmlu={write_rows(tmp_path / 'mmlu.jsonl', [tasks.choice(question)])}"]
    run, _ = served(tmp_path, lambda _: "May 2, 1979", *flags, "--detokenize")
    assert metric(run, "in_domain")["value"] == 1
    assert run.samples().set_index("task").loc["mmlu", "question"].startswith(question)


def test_the_protected_text_is_read_from_the_column_that_is_named(tmp_path, tiny_model):
    rows = [{"text": "A teaser", "whole": "The old ferry crossed", "question": "?", "answer": "a"}]
    data, copy = (write_rows(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl"))
    flags = ["-m", tiny_model, "--task", f"blocklisted={data}", "--column", "text=whole"]
    flags += ["--method", "memfree:unit=word", "--max-tokens", "blocklisted=1", "--overwrite"]

    def protected(*more):
        run = tasks.finished(tmp_path, *flags, "--protect", *more)
        return run.manifest.input["tasks"]["blocklisted"]["protected"]

    assert protected(data) == 1
    assert protected(copy) == 0
    assert protected(copy, "--column", "protect.text=whole") == 1
    unnamed = write_rows(tmp_path / "c.jsonl", [{"a": "b", "c": "d"}])
    assert "--column protect.text=NAME" in utility(tmp_path, *flags, "--protect", unnamed).output


def test_a_run_resumes_only_with_the_same_demonstrations(tmp_path, tiny_model):
    folder = tasks.mmlu(tmp_path / "mmlu", art=2, law=2)
    flags = ["-m", tiny_model, "--task", f"mmlu={folder}", "--shard-size", 1]
    run = tasks.finished(tmp_path, *flags)
    before = run.samples()
    run.folder.shard_path(2).unlink()
    assert tasks.finished(tmp_path, *flags).samples()["output"].equals(before["output"])
    write_rows(folder / "law" / "dev.jsonl", [tasks.choice("Another")])
    assert utility(tmp_path, *flags).exit_code == 2


def items(read, task, path, table, **more):
    path.write_text(table)
    settings = UtilitySettings.parse({"model": "m", "task": f"{task}={path}", **more})
    return next(read(settings, task, Counter()))


def test_a_fifth_lettered_choice_is_asked_too(tmp_path):
    table = "question,A,B,C,D,E,answer\nQ,v,w,x,y,z,1.0"
    (item,) = items(read_choices, "mmlu", tmp_path / "a.csv", table)
    assert (item.question, item.expected) == ("Q\nA. v\nB. w\nC. x\nD. y\nE. z", "B")


@pytest.mark.parametrize(
    "turns", [TURNS["turns"], [{"role": "user", "content": one} for one in TURNS["turns"]]]
)
def test_turns_as_pandas_saves_them(tmp_path, turns):
    table = f'question_id,turns\n81,"{turns}"'
    turns = items(read_conversations, "mt_bench", tmp_path / "a.csv", table, judge="j")
    assert [turn.question for turn in turns] == ["One?", "Two?"]


def test_a_blank_choice_keeps_its_letter_and_another_column_is_no_choice(tmp_path):
    table = "question,A,B,C,D,E,n,answer\nQ,v,,x,,,7,D"
    (item,) = items(read_choices, "mmlu", tmp_path / "a.csv", table)
    assert (item.question, item.expected) == ("Q\nA. v\nB. \nC. x\nD. ", "D")
