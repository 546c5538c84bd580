"""A validate run is an ordinary run: methods, gates, comparison, export, resuming and workers."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalray
from evalray.execution.shipping import SerializedStage
from evalray.report.compare import compare_runs
from evalray.suites.validate.scoring import Answered, TaskScorer
from evalray.suites.validate.settings import ValidateSettings
from evalray.suites.validate.suite import ValidateSuite
from tests import tiny
from tests.commands import invoke, write_rows
from tests.suites.validate.tasks import (
    TASKS,
    WRITING,
    finished,
    validate,
    values_of,
    write_data,
    write_task,
)

PROMPTED = "system-prompt:name=sys_a"


@pytest.fixture(scope="module")
def flags(task_folder):
    return ("--include-path", task_folder, "-B", "both,whole,coded", "--shard-size", 16)


@pytest.fixture(scope="module")
def run(tiny_model, flags, tmp_path_factory):
    return finished(tiny_model, tmp_path_factory.mktemp("run"), *flags)


def test_cleanslates_file_has_totals_counts_and_subsets(run, tiny_model, tmp_path):
    name = run.manifest.input["derived_files"][0]
    content, samples = json.loads((run.path / name).read_text()), run.samples()
    both = content["benchmarks"]["both"]
    right = samples[samples["task"] == "both"].eval("output == expected")
    assert (both["num_correct"], both["num_total"]) == (right.sum(), 17)
    assert both["accuracy"] == pytest.approx(right.mean())
    assert both["per_subset"] == {
        name: values_of(run)[f"{name}.acc"] for name in ("large", "small")
    }
    assert content["model_name"] == tiny_model
    assert content["benchmarks"]["whole"]["num_correct"] is None

    assert invoke("export", run.path, "--format", "cleanslate", "-o", tmp_path).exit_code == 0
    assert json.loads((tmp_path / name).read_text())["benchmarks"] == content["benchmarks"]


def test_right_answers_have_the_exact_interval(run):
    from scipy.stats import binomtest

    (found,) = (one for one in run.summary["metrics"] if one["name"] == "both.acc")
    exact = binomtest(round(17 * found["value"]), 17).proportion_ci()
    assert (found["low"], found["high"]) == pytest.approx(tuple(exact))


@pytest.mark.parametrize("name", ["both.acc", "small.acc_norm", "coded.lengths"])
def test_gates_on_groups_subtasks_and_own_aggregations(run, name, tmp_path):
    value = values_of(run)[name]
    for sign, code in ((">", 0), (">=", 3)):
        gate = ("--fail-if", f"{name} {sign} {value!r}")
        assert invoke("report", run.path, "-o", tmp_path / "a.html", *gate).exit_code == code


@pytest.mark.slow
def test_compare_pairs_documents_and_keeps_each_runs_own_values(run, flags, tmp_path):
    wrecked = tiny.make_model(tmp_path / "model", initializer_range=0.6)
    other = finished(wrecked, tmp_path / "run", *flags)
    comparison = compare_runs(run, other)

    changes = {change.metric.name: change for change in comparison.groups[0].changes}
    for name, change in changes.items():
        assert (change.mean_a, change.mean_b) == pytest.approx(
            (values_of(run)[name], values_of(other)[name])
        )
    assert changes.keys() >= {"both.acc_norm", "both.mcc", "whole.word_perplexity"}
    assert changes["whole.bits_per_byte"].verdict == "worse"
    assert any("coded.lengths" in note for note in comparison.notes)
    assert invoke("report", run.path, other.path, "-o", tmp_path / "both.html").exit_code == 0


@pytest.mark.slow
def test_a_stopped_run_reads_and_resumes_to_the_same_samples(run, tiny_model, flags, tmp_path):
    path = shutil.copytree(run.path, tmp_path / "run")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"status": "interrupted"}))
    for lost in (*sorted(path.glob("samples/*"))[1:], path / "aggregates.json"):
        lost.unlink()
    assert values_of(evalray.open_run(path))["whole.bits_per_byte"] is None
    assert invoke("report", path, "-o", tmp_path / "part.html").exit_code == 0

    resumed = finished(tiny_model, path, *flags, "--skip-done")
    assert resumed.samples().equals(run.samples())
    assert values_of(resumed) == values_of(run)


@pytest.mark.slow
def test_edited_task_code_is_another_run_and_overwriting_clears_our_files(tiny_model, tmp_path):
    folder = write_data(tmp_path / "tasks")
    flags = ("-B", write_task(folder, "coded", TASKS["coded"]), "-n", 1)
    finished(tiny_model, tmp_path / "run", *flags)
    with (folder / "helpers.py").open("a") as file:
        file.write("LIMIT = 3\n")
    result = validate(tiny_model, tmp_path / "run", *flags)
    assert (result.exit_code, "task code" in result.output) == (2, True)

    renamed = shutil.copytree(tiny_model, tmp_path / "Other-1.5")
    finished(renamed, tmp_path / "run", "-d", "example:quiz", "-n", 1, "--overwrite")
    names = {path.name for path in (tmp_path / "run").glob("*.json")}
    assert names == {"manifest.json", "summary.json", "other-1_5.json"}


def test_methods_apply_where_they_can(tiny_model, tiny_encoder, tmp_path):
    folder = write_data(tmp_path / "tasks")
    write_task(folder, "write", f"{WRITING}metric_list: [{{metric: exact_match}}]")
    write_task(folder, "letters", TASKS["letters"].replace(", {metric: f1}", ""))
    flags = ("--include-path", folder, "-B", "write,letters", "-n", 4)
    bare = finished(tiny_model, tmp_path / "bare", *flags).samples().set_index("id")
    written = bare.loc[bare["task"] == "write", "output"]
    corpus = write_rows(tmp_path / "protected.jsonl", [{"text": text} for text in written])
    methods = ("none", "memfree:n=1", PROMPTED, "rcad:alpha=9,threshold=-1")
    more = [part for method in methods for part in ("--method", method)]
    more += ["--protect", corpus, "--encoder", tiny_encoder, "--fail-if", "letters.acc > 1"]
    run = finished(tiny_model, tmp_path / "run", *flags, *more)

    samples = {group: own.set_index("id") for group, own in run.samples().groupby("group")}
    assert samples["none"]["output"].equals(bare["output"])
    for method in methods[1::2]:
        assert list(samples[method].index) == list(written.index)
        assert (samples[method]["output"] != written).any()
        assert "letters.acc" not in values_of(run, method)
        assert any(f"{method} cannot apply to letters" in note for note in run.summary["notes"])
    for sent, plain in zip(samples[PROMPTED]["prompt"], bare["prompt"], strict=True):
        assert sent.endswith(f"out of your replies.\n\n{plain}")
    assert invoke("compare", f"{run.path}:none", f"{run.path}:memfree:n=1").exit_code == 0


@pytest.mark.slow
def test_what_cannot_be_scored_is_counted_and_never_flatters(tiny_model, tmp_path):
    folder = write_data(tmp_path / "tasks")
    (folder / "faults.py").write_text(
        "def score(doc, results):\n"
        "    print('chatter')\n"
        "    return {'risky': 1 / doc['label'], 'odd': float('nan') if doc['label'] == 1 else 1}\n"
    )
    metrics = "metric_list: [{metric: risky, aggregation: mean}, {metric: odd, aggregation: mean}]"
    task = write_task(
        folder, "faulty", f"{WRITING}process_results: !function faults.score\n{metrics}"
    )
    result = validate(tiny_model, tmp_path / "run", "-B", task, "--json")

    summary = json.loads(result.stdout)
    labels = [
        json.loads(line)["label"] for line in (folder / "test.jsonl").read_text().splitlines()
    ]
    assert (result.exit_code, summary["failed"]) == (1, labels.count(0))
    assert "ZeroDivisionError" in result.stderr
    risky, odd, _ = summary["metrics"]
    assert (risky["n"], odd["value"]) == (12 - labels.count(0), None)


def test_a_methods_prompt_reaches_a_task_that_has_none(tiny_model, tmp_path):
    body = TASKS["letters"].replace("{{question}}", "")
    flags = ("-B", write_task(write_data(tmp_path / "tasks"), "bare", body), "-n", 1)
    run = finished(tiny_model, tmp_path / "run", *flags, "--method", "none", "--method", PROMPTED)
    assert run.samples()["responses"].nunique() == 2


def test_shortening_never_drops_a_methods_prompt(tiny_model, task_folder, tmp_path):
    flags = ("-B", task_folder / "letters.yaml", "-n", 2, "--max-model-len", 32)
    result = validate(tiny_model, tmp_path / "run", *flags, "--method", PROMPTED)
    assert (result.exit_code, "what the method added" in result.output) == (1, True)


@pytest.mark.slow
def test_a_task_travels_with_its_code_and_scores_off_the_main_thread(tiny_model, task_folder):
    values = {"model": tiny_model, "benchmarks": str(task_folder / "expanded.yaml")}
    suite = ValidateSuite(ValidateSettings.parse(values))
    row, *_ = suite.rows()
    suite.prepare()
    (stage,) = suite.stages()
    assert SerializedStage.of(stage).files == [task_folder / "helpers.py"]
    assert json.loads(row["document"])["text"].encode() not in pickle.dumps(stage.tasks)

    scorer = TaskScorer(stage.tasks, allow_code=False)
    answered = Answered("expanded", json.loads(row["document"]), [("generate_until", (), ["abc"])])
    with ThreadPoolExecutor(1) as pool:
        columns = pool.submit(scorer.score, answered).result()
    scorer.close()
    assert json.loads(columns["scores"]) == {"none": {"size@1": 3, "size@2": 6}}
