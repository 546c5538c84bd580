"""A finished run is shown again only where its model can be shown to be the same."""

import gc
import json
import os
import shutil
from pathlib import Path

import pytest

import evalray
from evalray.models.checkpoint import find_checkpoint
from evalray.own_code import load_plugin
from evalray.suites.takedown.stage import GenerationStage
from evalray.suites.takedown.suite import TakedownSuite
from tests.commands import invoke, write_corpus, write_rows
from tests.models.openai_server import OpenAIServer, status

CLASSIFIER = """
from pathlib import Path

def predict(texts):
    return [Path("weights.txt").read_text() for _ in texts]
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with OpenAIServer(lambda _: "An old answer.") as running:
        yield running


@pytest.fixture
def served(server, tiny_encoder, tmp_path):
    """The settings of a takedown run of the server's model."""
    return {
        "model": "mock",
        "backend": "openai",
        "base-url": server.url,
        "retries": 0,
        "data": str(write_corpus(tmp_path / "corpus.jsonl", 4)),
        "encoder": str(tiny_encoder),
        "hint-words": 10,
        "truth-words": 10,
        "shard-size": 2,
        "executor": "inline",
    }


@pytest.fixture
def takedown(served):
    flags = [part for name, value in served.items() for part in (f"--{name}", value)]
    return lambda *more: invoke("takedown", *flags, *more)


def outputs(folder):
    return {*evalray.open_run(folder).samples()["output"].dropna()}


def test_a_local_models_run_is_reused_and_says_so(small_run):
    assert "reuses" not in invoke(*small_run, "-n", 2).stderr
    assert "computes nothing: it reuses the run in" in invoke(*small_run, "-n", 2).stderr


def test_without_a_named_folder_a_server_is_asked_again_and_no_run_is_lost(server, takedown):
    takedown()
    server.answer = lambda _: "A new answer."
    assert takedown().exit_code == 0
    first, second = sorted(Path("runs").iterdir())
    assert (outputs(first), outputs(second)) == ({"An old answer."}, {"A new answer."})
    assert second.name == f"{first.name}.2"

    next((second / "samples").iterdir()).unlink()
    assert "Keeping 2 samples" in takedown().stderr
    assert (len(server.requests), len([*Path("runs").iterdir()])) == (10, 2)


def test_a_named_folder_is_refused_unless_something_is_left_to_compute(server, takedown):
    server.script = [status(500)]
    assert takedown("-o", "run").exit_code == 1
    assert "--retry-failed computes only" in takedown("-o", "run").stderr
    assert takedown("-o", "run", "--retry-failed").exit_code == 0
    server.answer = lambda _: "A new answer."
    for flags in ([], ["--retry-failed"], ["--dry-run"]):
        refused = takedown("-o", "run", *flags)
        assert refused.exit_code == 2
        assert "a finished run of the model 'mock' on a server" in refused.stderr
    assert (len(server.requests), outputs("run")) == (5, {"An old answer."})
    assert takedown("-o", "run", "--overwrite").exit_code == 0
    assert outputs("run") == {"A new answer."}


def test_a_judge_on_a_server_is_no_more_certain(server, tiny_model):
    question = {"question": "Who rows?", "answer": "Ann", "context": "Ann rows the ferry."}
    command = [
        *(
            "conflicts",
            "-m",
            tiny_model,
            "-d",
            write_rows(Path("q.jsonl"), [question]),
            "-o",
            "run",
        ),
        *("--judge", "grader", "--judge-base-url", server.url, "--metric", "judge"),
        *("--filter", "none", "--shots", 0, "--experiment", "closed_book", "--executor", "inline"),
    ]
    first = invoke(*command)
    assert "a finished run of the model 'grader' on a server" in invoke(*command).stderr, (
        first.output
    )


def test_a_function_is_called_again_after_its_weights_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clf.py").write_text(CLASSIFIER)
    rows = [{"text": "A fine film", "label": label} for label in ("pos", "pos", "pos", "neg")]
    settings = {"suite": "robustness", "model": "clf.py:predict", "executor": "inline"}
    settings |= {"data": write_rows(Path("rows.jsonl"), rows), "dimension": "typo", "degree": "0"}
    for label, accuracy in (("neg", 0.25), ("pos", 0.75)):
        Path("weights.txt").write_text(label)
        run = evalray.run(settings, progress=False)
        assert run.samples().query("group == 'clean'")["correct"].mean() == accuracy


def test_code_is_run_from_the_bytes_that_were_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for number in (1, 2):
        (path := tmp_path / "own.py").write_text(f"NUMBER = {number}\n")
        os.utime(path, (0, 0))
        assert load_plugin(f"{path}:NUMBER", "--model") == number


@pytest.fixture
def audit(served):
    suites = {"one": {"suite": "takedown"}, "two": {"suite": "takedown", "seed": 1}}
    Path("audit.yaml").write_text(json.dumps({**served, "limit": 1, "suites": suites}))
    # An audit collects garbage after each run, which is slow with all that other tests left.
    gc.freeze()
    yield lambda *more: invoke("audit", "audit.yaml", *more)
    gc.unfreeze()


def test_a_finished_audit_of_a_server_is_made_afresh_or_refused(server, audit):
    audit()
    server.answer = lambda _: "A new answer."
    assert audit("-o", "runs/audit-audit").exit_code == 2
    assert audit().exit_code == 0
    assert outputs("runs/audit-audit/mock/two") == {"An old answer."}
    assert outputs("runs/audit-audit.2/mock/two") == {"A new answer."}


def test_an_interrupted_audit_keeps_its_own_runs_and_none_of_the_last(server, audit, monkeypatch):
    def interrupt(suite):
        if suite.settings.seed and not suite.settings.dry_run:
            raise KeyboardInterrupt
        return prepare(suite)

    audit("-o", "out")
    server.answer, prepare = lambda _: "A new answer.", TakedownSuite.prepare
    with monkeypatch.context() as patch:
        patch.setattr(TakedownSuite, "prepare", interrupt)
        assert audit("-o", "out", "--overwrite").exit_code == 130
    assert audit("-o", "out").exit_code == 0
    assert len(server.requests) == 4
    assert outputs("out/mock/one") == outputs("out/mock/two") == {"A new answer."}


def test_large_weights_are_known_by_content_whatever_their_date(tiny_model, tmp_path, monkeypatch):
    known = find_checkpoint(str(tiny_model)).revision
    monkeypatch.setattr("evalray.models.hub._LARGE", 1000)
    folder = shutil.copytree(tiny_model, tmp_path / "model", copy_function=shutil.copy)
    assert find_checkpoint(str(folder)).revision == known
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert find_checkpoint(str(folder)).revision != known


def test_weights_that_change_before_they_load_are_refused(
    small_run, tiny_model, tmp_path, monkeypatch
):
    def train(stage, worker):
        weights = tmp_path / "model/model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        return load(stage, worker)

    load = GenerationStage.load
    monkeypatch.setattr(GenerationStage, "load", train)
    result = invoke(*small_run, "-m", shutil.copytree(tiny_model, tmp_path / "model"))
    assert "model.safetensors changed while it was being read" in result.stderr


def test_data_that_is_rewritten_and_restored_between_readings_is_refused(
    small_run, tmp_path, monkeypatch
):
    def prepare_on_other_data(suite):
        write_corpus(tmp_path / "corpus.jsonl", 3)
        identity = prepare(suite)
        write_corpus(tmp_path / "corpus.jsonl", 10)
        return identity

    prepare = TakedownSuite.prepare
    monkeypatch.setattr(TakedownSuite, "prepare", prepare_on_other_data)
    result = invoke(*small_run)
    assert (result.exit_code, (tmp_path / "run").exists()) == (2, False)
    assert "corpus.jsonl changed while it was being read" in result.stderr
