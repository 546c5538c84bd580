"""A user's suite in one class."""

import json
import re
import sys
from html import unescape
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalray
from evalray.errors import EvalrayError, InputError
from evalray.models.engine import EngineModel
from tests import tiny
from tests.commands import install, invoke, write_rows

QUIZ = '''
from evalray import Metric, SimpleSuite

open("imported", "w").close()

class Quiz(SimpleSuite):
    """Ask questions."""

    inputs = ("question", "answer")
    metrics = [
        Metric("logprob", "Log-probability", None, 0, "higher", worst_case=True),
        Metric("long", "Share of long replies", 0, 1, "lower"),
    ]
    heat: float = 0.0

    def score(self, row, model):
        reply = model.generate(row["question"], 4, temperature=self.heat)
        logprobs = model.logprobs(" " + row["answer"], after=row["question"])
        return {"logprob": sum(logprobs), "long": len(reply) > 1 / int(row["id"])}
'''
ROWS = [{"id": n, "question": tiny.prose(n, 4 + n), "answer": "the harbour"} for n in range(1, 9)]


@pytest.fixture
def quiz(tmp_path, monkeypatch, tiny_model):
    """The settings of a run, with its files in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("quiz.py").write_text(f"{QUIZ}# {tmp_path}")
    write_rows(Path("quiz.jsonl"), ROWS)
    where = {"output": "run", "executor": "inline", "device": "cpu"}
    return {"suite": "quiz.py:Quiz", "model": tiny_model, "data": "quiz.jsonl", **where}


def edit(old, new):
    Path("quiz.py").write_text(Path("quiz.py").read_text().replace(old, new))


def test_the_numbers_are_the_models_whatever_the_shards(quiz, tiny_model):
    quiz["suite"] += ":heat=1"
    whole = evalray.run(quiz).samples()
    model, encode = (k.from_pretrained(tiny_model) for k in (AutoModelForCausalLM, AutoTokenizer))
    for row, found in zip(ROWS, whole.logprob, strict=True):
        ids = torch.tensor(encode(f"{row['question']} {row['answer']}").input_ids)
        each = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        start = len(encode(row["question"]).input_ids)
        assert found == pytest.approx(each[start - 1 :].sum().item(), abs=1e-3)
    cut = evalray.run(quiz | {"shard_size": 3, "offset": 1, "output": "cut"}).samples()
    other = evalray.run(quiz | {"seed": 1, "output": "other"}).samples()
    assert list(cut.output) == list(whole.output)[1:] != list(other.output)[1:]
    assert all(row["question"] in sent for row, sent in zip(ROWS, whole.sent, strict=True))


def test_a_row_that_cannot_be_scored_fails_alone_and_is_counted(quiz):
    edit("sum(logprobs)", "{'2': 1, '3': float('nan'), '4': 'x', '5': None}.get(row['id'], -1)")
    odd = [{**ROWS[0], "id": 0}, {**ROWS[0], "id": 9, "answer": None}]
    write_rows(Path("quiz.jsonl"), [*ROWS, *odd, {**ROWS[0], "id": 10, "question": "a " * 9000}])
    run = evalray.run(quiz | {"max_errors": 6})
    errors = run.samples().set_index("id").error.dropna().to_dict()
    assert list(errors) == ["2", "3", "4", "0", "9", "10"]
    assert "gave 1 for logprob, which takes a finite number from -inf to 0" in errors["2"]
    assert errors["0"] == "ZeroDivisionError: division by zero (quiz.py, line 19)"
    assert errors["9"] == "The row has no answer."
    counted = {one["name"]: one["n"] for one in run.summary["metrics"]}
    assert (run.summary["failed"], counted["logprob"], counted["long"]) == (6, 4, 5)
    assert "6 of 11 samples failed or are empty: no result" in Path("run/report.html").read_text()


def test_a_run_resumes_only_with_the_same_code(quiz):
    first = evalray.run(quiz | {"shard_size": 4}).samples()
    Path("run/samples/shard-0000001.parquet").unlink()
    assert evalray.preview(quiz).saved_shards == 1
    assert list(evalray.run(quiz).samples().output) == list(first.output)
    with pytest.raises(InputError, match=r"your code in quiz\.py, which may have changed"):
        evalray.run(quiz)
    edit("sum(", "max(")
    with pytest.raises(InputError, match="code: the content that the run uses has changed"):
        evalray.run(quiz)


def test_reading_a_run_imports_nothing_that_it_names(quiz):
    evalray.run(quiz | {"heat": 0.5})
    edit("Ask", "Put")
    evalray.run(quiz | {"output": "later"})
    edit("Put", "Pose")
    Path("imported").unlink()
    assert invoke("report", "run", "-o", "page.html").exit_code == 0
    page = unescape(Path("page.html").read_text())
    assert re.search(r"evalray run quiz\.py:Quiz \\.*--heat 0\.5", page, re.DOTALL)
    assert invoke("report", "run", "--fail-if", "logprob.max < 0").exit_code == 3
    assert "code differs" in " ".join(invoke("compare", "run", "later").output.split())
    assert "logprob" in invoke("export", "run", "--format", "csv").stdout

    manifest = json.loads(Path("run/manifest.json").read_text())
    for change, told in (
        ({"suite": "quiz.py:Quiz", "input": {}}, "is not installed"),
        ({"input": {"declared": {"spec": "quiz.py:Quiz"}}}, "damaged"),
    ):
        Path("run/manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=told):
            evalray.open_run("run")
    assert not Path("imported").exists()


@pytest.mark.slow
def test_an_audit_and_an_entry_point_name_it_too(quiz, monkeypatch, tmp_path):
    suites = {"quiz.py:Quiz": None, "hot": {"suite": "quiz.py:Quiz:heat=2"}}
    top = {name: quiz[name] for name in ("model", "data", "executor")}
    done = evalray.audit({**top, "suites": suites}, limit=2, output="audit")
    heats = {run.path.name: run.manifest.settings["heat"] for run in done.runs}
    assert heats == {"Quiz": 0, "hot": 2}
    assert len(evalray.open_audit("audit").runs) == 2
    install(monkeypatch, tmp_path, "[evalray.suites]\nquiz = quiz:Quiz")
    assert "--heat NUMBER" in invoke("quiz", "--help").stdout
    del sys.modules["quiz"]


def test_a_broken_model_stops_the_run_and_fails_no_row(quiz, monkeypatch):
    monkeypatch.setattr(EngineModel, "score", lambda *_: 1 / 0)
    with pytest.raises(EvalrayError, match="The model failed: ZeroDivisionError"):
        evalray.run(quiz)
    assert not list(Path("run").rglob("*.parquet"))


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("def score", "def scor", "Did you mean 'score'"),
        ("def score", "def measure", r"must define score\(\)"),
        ("heat: float = 0.0", "def parse(self): ...", "Every suite has 'parse'"),
        ("heat: float = 0.0", "offset: int = 3", "Every suite has 'offset'"),
        ("metrics = [", "_metrics = [", "needs a list of its metrics"),
        ('"higher"', '"more"', "better: Input should be 'lower' or 'higher'"),
        ('Metric("long"', 'Metric("error"', "cannot call an input or a metric 'error'"),
        ('Metric("long"', 'Metric("answer"', "cannot call an input or a metric 'answer'"),
        ('("question", "answer")', '("question")', r"Quiz\.inputs: "),
        ('"answer")', '"reply")', "reply"),
        ("heat: float = 0.0", "def rows(self): return [{'id': 1}]", "gave a row without 'answer'"),
        ("heat: float = 0.0", "def prepare(self): 1 / 0", r"prepare.* \(quiz\.py, line 14\)"),
        ('"long": len', '"lnog": len', "Did you mean 'long'"),
        ("(SimpleSuite)", "", r"not a class that extends evalray\..*SimpleSuite"),
    ],
)
def test_a_mistake_in_the_class_is_explained(quiz, old, new, told):
    edit(old, new)
    with pytest.raises(InputError, match=told):
        evalray.run(quiz)
