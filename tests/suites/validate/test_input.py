"""What is refused before any weights load, and what the flags of other tools mean."""

import json
import socket
from pathlib import Path

import pytest

from evalray.cli.compat.cleanslate import VALIDATE
from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.suites.validate import benchmarks as catalogue
from evalray.suites.validate.questions import questions_config
from evalray.suites.validate.settings import ValidateSettings
from tests.commands import write_rows
from tests.suites.validate.tasks import TASKS, WRITING, finished, validate, write_data, write_task

MARKING = "from pathlib import Path\nPath(__file__).with_name('ran').touch()\n" + (
    "def score(doc, results):\n"
    "    import os\n"
    "    return {'acc': float(os.environ['HF_ALLOW_CODE_EVAL'])}\n"
)
UNSAFE = "unsafe_code: true\nprocess_results: !function marking.score\nmetric_list: [{metric: acc}]"


@pytest.fixture(autouse=True)
def few_built_in_tasks(monkeypatch):
    """lm-eval takes many seconds to index all of its own."""
    monkeypatch.setattr(catalogue, "BUILT_IN", catalogue.BUILT_IN / "humaneval")


@pytest.fixture(autouse=True)
def no_host_is_looked_up(monkeypatch):
    asked = []

    def refuse(host, *_, **__):
        asked.append(host)
        raise OSError("No host may be looked up in this test.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not asked


@pytest.fixture
def refusal(tiny_model, tmp_path, monkeypatch):
    def refused(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(ModelSpec, "load", lambda *_: pytest.fail("Weights were loaded."))
            result = validate(tiny_model, tmp_path / "run", *flags)
        assert (result.exit_code, (tmp_path / "run").exists()) == (2, False), result.output
        return " ".join(result.output.split())

    return refused


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-B", "leters"], "Did you mean 'letters'?"),
        (["-B", "humaneval_plus"], "--allow-code"),
        (["-B", "both,small"], "would run twice"),
        (["-B", "letters", "--offset", 12], "no documents after --offset 12"),
        (["-B", "letters", "--method", "top-k"], "cannot apply to letters"),
        (["-B", "whole", "--method", "none", "--method", "system-prompt"], "cannot apply to whole"),
        (["-B", "translate", "--method", "memfree"], "--protect CORPUS"),
        (["-B", "translate", "--max-model-len", 10], "--max-tokens"),
        (["-B", "small", "--num-fewshot", 50], "--num-fewshot"),
        (["-B", "letters", "--thinking", "--prompt-style", "chat"], "Drop --thinking"),
        (["-B", "letters", "--split", "test"], "--split describes -d"),
        (["-B", "full"], "needs a model to judge"),
        (["-B", "cleanslate_qa", "--judge", "gemini-x"], "needs GEMINI_API_KEY"),
    ],
)
def test_flags_that_cannot_work(refusal, task_folder, flags, message, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    assert message in refusal("--include-path", task_folder, *flags)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("doc_to_text: [unclosed", "mine.yaml"),
        (WRITING + "metric_list: [{metric: exact_mach}]", "Did you mean 'exact_match'?"),
        (WRITING.replace("{{question}}", "{{qustion}}"), "'qustion' is undefined"),
        (WRITING.replace("do_sample: false", "num_beams: 4"), "set num_beams"),
        (WRITING + "process_results: !function helpers.absent", "no function 'absent'"),
    ],
)
def test_faults_in_a_task(refusal, tmp_path, body, message):
    folder = write_data(tmp_path / "tasks")
    write_task(folder, "mine", body)
    assert message in refusal("--include-path", folder)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_task_that_samples_keeps_vllms_logits_processor(
    tiny_model, tmp_path, monkeypatch, is_sampled
):
    def load(spec, *_):
        raise InputError(f"needs_processor={spec.needs_processor}")

    monkeypatch.setattr(ModelSpec, "load", load)
    folder = write_data(tmp_path / "tasks")
    decoding = "do_sample: true, temperature: 0.5" if is_sampled else "do_sample: false"
    write_task(folder, "mine", WRITING.replace("do_sample: false", decoding))

    result = validate(tiny_model, tmp_path / "run", "--include-path", folder, "-B", "mine")

    assert f"needs_processor={is_sampled}" in result.output


def test_a_task_that_runs_code_is_not_even_loaded_without_the_flag(refusal, tiny_model, tmp_path):
    folder = write_data(tmp_path / "tasks")
    (folder / "marking.py").write_text(MARKING)
    write_task(folder, "risky", f"{WRITING}tag: hidden\n{UNSAFE}")
    (folder / "outer.yaml").write_text("group: outer\ntask: [hidden]\n")
    flags = ("--include-path", folder, "-B", "outer", "-n", 1)
    assert "The task risky runs code" in refusal(*flags)
    assert not (folder / "ran").exists()

    run = finished(tiny_model, tmp_path / "run", *flags, "--confirm-run-unsafe-code")
    assert run.samples()["score"].tolist() == [1]


def test_a_group_may_hold_a_group_under_either_key(tmp_path):
    folder = write_data(tmp_path / "tasks")
    write_task(folder, "mine", WRITING)
    (folder / "inner.yaml").write_text("group: inner\ntask: [mine]\n")
    for key in ("task", "group"):
        (folder / "outer.yaml").write_text(f"group: outer\ntask: [{{{key}: inner, repeats: 2}}]\n")
        assert catalogue.TaskFinder([str(folder)]).everything() == ["outer"]


def test_a_dry_run_counts_tokens_and_warns_of_a_misspelt_gate(tiny_model, tmp_path):
    task = write_task(write_data(tmp_path / "tasks"), "mine", TASKS["filtered"])
    gates = ("--fail-if", "mine.exact_match.own < 1", "--fail-if", "mine.exact_match.onw < 1")
    result = validate(tiny_model, tmp_path / "run", "-B", task, "--dry-run", "--json", *gates)
    preview = json.loads(result.stdout)
    assert (preview["samples"], preview["tokens"]["most_output"]) == (12, 12 * 2 * 10)
    assert result.stderr.count("will fail") == 1


def places(path, **more):
    settings = ValidateSettings.parse({"model": "m", "data": path, **more})
    return list(questions_config(settings)["custom_dataset"]()["test"]["answer"])


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["B", "A"], [1, 0]),
        ([1, 0], [1, 0]),
        (["1", "3"], [0, 2]),
        (["c", "A"], [2, 0]),
        (["2.0", "0.0"], [2, 0]),
        (["2.0", "1.0"], [1, 0]),
    ],
)
def test_one_reading_of_the_answers_fits_the_whole_table(tmp_path, answers, expected):
    rows = [{"question": "How many?", "choices": [1, 2, 3], "answer": one} for one in answers]
    assert places(write_rows(tmp_path / "quiz.jsonl", rows)) == expected


def test_places_that_may_count_from_one_are_remarked(tmp_path, caplog):
    (tmp_path / "quiz.csv").write_text("question,A,B,C,answer\nOne?,v,w,x,1\nTwo?,v,w,x,2\n")
    assert places(tmp_path / "quiz.csv") == [1, 2]
    assert "If they count from 1" in caplog.text


def test_lettered_columns_may_be_any_number(tmp_path):
    (tmp_path / "quiz.csv").write_text(
        "question,A,B,C,D,E,answer\nOne?,v,w,x,y,z,E\nTwo?,v,w,,,,B\n"
    )
    assert places(tmp_path / "quiz.csv") == [4, 1]
    assert places(tmp_path / "quiz.csv", benchmarks="cleanslate_qa", judge="j") == ["z", "w"]


def test_letters_without_choices_are_not_scored_unremarked(tmp_path, caplog):
    (tmp_path / "known.csv").write_text("question,Option A,Option B,answer\nOne?,v,w,B\n")
    (tmp_path / "other.csv").write_text("question,first,second,answer\nOne?,v,w,B\n")
    assert (places(tmp_path / "known.csv"), caplog.text) == ([1], "")
    assert places(tmp_path / "other.csv") == ["B"]
    assert "--column A=NAME" in caplog.text


def test_faults_in_a_table_name_the_row(tmp_path, task_folder):
    (tmp_path / "quiz.csv").write_text("question,A,B,C,D,answer\nOne?,a,b,c,d,C\nTwo?,a,b,c,d,E\n")
    with pytest.raises(InputError, match=r"quiz\.csv, row 3: the answer is none of the choices"):
        places(tmp_path / "quiz.csv")
    with pytest.raises(InputError, match="--include-path"):
        places(task_folder)


def test_cleanslates_flags_and_config():
    saved = {"eval": {"batch_size": 256, "tau_min": 0.1}, "vllm": {"num_gpus": 2}}
    flags = {"model": "qwen-8b", "batch_size": "auto", "theirs_workers": "3", "theirs_push": True}
    settings = ValidateSettings.parse(VALIDATE.runs("validate", flags, saved)["validate"])
    assert (settings.tp_size, settings.workers, settings.batch_size) == (2, "3", None)
    assert settings.names == ("mmlu", "hellaswag", "arc_easy", "arc_challenge")


def test_the_job_runs_the_bundled_quiz(tiny_model, tmp_path):
    config = Path(__file__).parents[3] / "jobs" / "validate.yaml"
    run = finished(tiny_model, tmp_path / "run", "--config", config)
    assert run.summary["rows"] == 24
    assert run.samples()["expected"].iloc[0] == "carbon dioxide"
