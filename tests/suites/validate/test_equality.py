"""Our scores are those of lm-eval's own `hf` back end."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.suites.validate.aggregate import AGGREGATIONS
from evalray.suites.validate.schema import metric_name
from evalray.suites.validate.settings import DEFAULT, ValidateSettings
from evalray.suites.validate.suite import ValidateSuite
from tests import tiny
from tests.models.openai_server import OpenAIServer
from tests.suites.validate import shipped
from tests.suites.validate.tasks import (
    TASKS,
    WRITING,
    by_lm_eval,
    finished,
    values_of,
    write_data,
    write_task,
)

NAMES = ["both", *(name for name in TASKS if name not in ("large", "small"))]


def assert_equal(run, theirs):
    expected = {
        metric_name(task, *key.split(",")): value
        for task, results in theirs["results"].items()
        for key, value in results.items()
        if "," in key and "_stderr" not in key
    }
    assert values_of(run) == pytest.approx(expected, rel=1e-4)
    samples = run.samples().set_index("id")
    for task, logged in theirs["samples"].items():
        for sample in logged:
            ours = samples.loc[f"{task}:{sample['doc_id']}"]
            responses = json.loads(ours["responses"])
            if isinstance(responses[0][0], str):
                assert responses == sample["resps"]
            else:
                assert np.allclose(responses, sample["resps"], atol=1e-3)
            if "whole" not in task:
                assert ours["prompt"] == sample["arguments"][0][0]


@pytest.mark.slow
def test_every_kind_of_task_and_aggregation_with_prompts_that_overflow(task_folder, tmp_path):
    # The weights have room for exactly 48 positions, so one too many would show.
    tokenizer = tiny.make_tokenizer(adds_start=True)
    model = tiny.make_model(tmp_path / "model", "gpt2", tokenizer, max_position_embeddings=48)
    run = finished(model, tmp_path / "run", "--include-path", task_folder, "--shard-size", 7)

    assert_equal(run, by_lm_eval(model, task_folder, NAMES))
    assert list(run.manifest.input["benchmarks"]) == sorted(NAMES)
    shortened = run.samples().groupby("task")["shortened"].sum()
    assert shortened["last_word"] > 0
    assert any(f"{shortened['last_word']} of 12 in last_word" in n for n in run.summary["notes"])
    for one in run.summary["metrics"]:
        if one["name"].startswith(("coded.lengths", "expanded")):
            assert one["low"] is None
        elif one["low"] is not None:
            assert one["low"] <= one["value"] <= one["high"]
    assert run.analysis.measures["expanded.size@2"].metric.better == "lower"


@pytest.mark.slow
def test_lm_evals_own_files_of_the_default_benchmarks_and_coqa(tiny_model, tmp_path, monkeypatch):
    folder = shipped.copy_tasks(tmp_path / "tasks")
    monkeypatch.setattr("datasets.load_dataset", shipped.load_dataset)
    monkeypatch.setattr("evalray.suites.validate.benchmarks.BUILT_IN", folder)
    run = finished(tiny_model, tmp_path / "run", "--num-fewshot", 1)

    assert_equal(run, by_lm_eval(tiny_model, folder, list(DEFAULT), num_fewshot=1))
    saved = json.loads((run.path / run.manifest.input["derived_files"][0]).read_text())
    assert len(saved["benchmarks"]["mmlu"]["per_subset"]) == len(shipped.SUBJECTS)

    with OpenAIServer(lambda request: " A mill.") as server:
        run = finished("served", tmp_path / "coqa", "-B", "coqa", "--base-url", server.url)
    assert values_of(run) == {"coqa.em": 0, "coqa.f1": pytest.approx(2 / 3)}


def test_chat_turns_and_an_opened_reply(tiny_model, tmp_path):
    folder = write_data(tmp_path / "tasks")
    write_task(folder, "choose", TASKS["large"])
    write_task(folder, "opened", WRITING + "gen_prefix: 'The answer is'\nfewshot_split: train")
    flags = ("--apply-chat-template", "--num-fewshot", 3, "-n", 4)
    run = finished(tiny_model, tmp_path / "run", "--include-path", folder, *flags)

    chat = {"apply_chat_template": True, "fewshot_as_multiturn": True}
    names = ["choose", "opened"]
    assert_equal(run, by_lm_eval(tiny_model, folder, names, limit=4, num_fewshot=3, **chat))
    assert run.samples()["prompt"].iloc[-1].endswith("assistant\nThe answer is")


def test_an_encoder_decoder(task_folder, tmp_path):
    # Not generation, where `hf` lets such a model write as many more tokens as its prompt has.
    model, names = tiny.make_model(tmp_path / "model", "t5"), ["letters", "last_word"]
    run = finished(
        model, tmp_path / "run", "--include-path", task_folder, "-B", ",".join(names), "-n", 3
    )
    assert_equal(run, by_lm_eval(model, task_folder, names, limit=3))


def test_examples_do_not_depend_on_the_offset(tiny_model, task_folder):
    def prompts(**values):
        values |= {"model": tiny_model, "benchmarks": str(task_folder / "large.yaml")}
        rows = ValidateSuite(ValidateSettings.parse(values)).rows()
        return {row["id"]: row["requests"] for row in rows}

    whole, part = prompts(limit=6), prompts(offset=4, limit=2)
    assert part == {name: whole[name] for name in ("large:4", "large:5")}
    assert prompts(limit=6, seed=5) != whole


SENTENCE = st.lists(st.sampled_from(["the", "old", "ferry", "ran", "."]), min_size=1, max_size=9)
PAIR = st.tuples(SENTENCE.map(" ".join), SENTENCE.map(" ".join))
WEIGHED = st.tuples(st.floats(-30, 0), st.integers(1, 9))
ITEMS = {
    "perplexity": st.floats(-30, 0),
    "weighted_perplexity": WEIGHED,
    "bits_per_byte": WEIGHED,
    "f1": st.tuples(st.integers(0, 1), st.integers(0, 1)),
    "matthews_corrcoef": st.tuples(st.integers(0, 3), st.integers(0, 3)),
    **dict.fromkeys(("bleu", "chrf", "chrf++", "ter"), PAIR),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ITEMS)
@settings(max_examples=8)
@given(data=st.data())
def test_a_resample_has_the_value_that_lm_eval_gives_its_documents(name, data):
    from lm_eval.api.registry import get_aggregation

    drawn = data.draw(st.lists(st.tuples(ITEMS[name], st.integers(1, 3)), min_size=1, max_size=8))
    ours, sums = AGGREGATIONS[name], np.zeros(32)
    rows = [np.array(ours.parts(item), float) * count for item, count in drawn]
    for row in rows:
        sums[: len(row)] += row
    theirs = get_aggregation(name)([item for item, count in drawn for _ in range(count)])
    assert math.isclose(ours.of_sums(sums[: max(map(len, rows))]), theirs, abs_tol=1e-9)
