"""From prompts: a local model, a server, and a judge behind one."""

import csv
import json
import pickle

import pytest

from evalray.report.compare import compare_runs
from evalray.suites.selfcheck.settings import SelfcheckSettings
from evalray.suites.selfcheck.suite import SelfcheckSuite
from tests import tiny
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer, status
from tests.suites.selfcheck.runs import UNLABELLED, finished, selfcheck, values

PROMPTS = [{"id": f"p{seed}", "prompt": tiny.prose(seed, 6)} for seed in range(8)]


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", PROMPTS)


def behind(server, *flags):
    return ("-m", "m", "--backend", "openai", "--base-url", server.url, "--retries", 0, *flags)


def answers(run):
    frame = run.samples().query("position == 0 and group == 'ngram'")
    return {one.passage: (one.response, list(one.samples)) for one in frame.itertuples()}


def test_a_text_depends_only_on_the_seed_its_row_and_its_number(prompts, tiny_model, tmp_path):
    flags = ("-m", tiny_model, "--max-tokens", 6, "--num-samples", 3, "-n", 2)
    scorers = ("--scorer", "ngram", "--scorer", "probability")

    first = finished(prompts, tmp_path / "a", *flags, *scorers)
    moved = finished(
        prompts, tmp_path / "b", *flags, "--offset", 1, "--num-samples", 2, "--shard-size", 1
    )
    seeded = finished(prompts, tmp_path / "c", *flags, "--seed", 1)

    response, samples = answers(first)["p1"]
    assert len({response, *samples}) == 4
    assert answers(moved)["p1"] == (response, samples[:2])
    assert answers(seeded)["p1"][0] == response
    assert not set(answers(seeded)["p1"][1]) & set(samples)
    assert values(first, "probability")["score"] > 0
    assert "2 answers and 6 samples reached --max-tokens" in first.summary["notes"][0]


def test_a_dry_run_counts_every_text_and_a_misfit_is_refused(prompts, tiny_model, tmp_path):
    flags = ("-m", tiny_model, "--num-samples", 3, "--dry-run", "--json")

    preview = selfcheck(prompts, tmp_path / "run", *flags, "--max-tokens", 10)
    refused = selfcheck(prompts, tmp_path / "run", *flags, "--max-tokens", 5000)

    assert json.loads(preview.stdout)["tokens"]["most_output"] == 8 * 4 * 10
    assert refused.exit_code == 2
    assert "Lower --max-tokens" in " ".join(refused.output.split())


def test_the_stage_travels_small_and_a_lost_row_keeps_its_prompt(prompts, tiny_model, tmp_path):
    nli = tiny.make_classifier(tmp_path / "nli", ["entailment", "neutral", "contradiction"])
    settings = {"data": prompts, "model": tiny_model, "scorer": f"nli:model={nli}"}
    suite = SelfcheckSuite(SelfcheckSettings.parse(settings))
    row, *_ = suite.rows()
    suite.prepare()

    ((name, _),) = suite.sample_keys(row)
    known = suite.known_columns(row, name)

    assert len(pickle.dumps(suite.stages())) < 20_000
    assert (known["prompt"], known["response"], known["position"]) == (row["prompt"], None, 0)


def test_only_the_samples_of_a_ready_answer_are_generated(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", UNLABELLED[:1])
    with OpenAIServer(lambda request: f"Sample {request.body['seed']}.") as server:
        flags = ("--column", "samples=", "--num-samples", 2, "--system-prompt", "Be brief.")
        run = finished(data, tmp_path / "run", *behind(server, *flags, "--temperature", 0.7))

    ((response, samples),) = answers(run).values()
    assert (response, len(set(samples))) == (UNLABELLED[0]["response"], 2)
    sent = [(one.body["temperature"], one.body["messages"][0]) for one in server.requests]
    assert sent == [(0.7, {"role": "system", "content": "Be brief."})] * 2


def test_failed_prompts_count_as_answers_and_can_be_retried(prompts, tmp_path):
    failing = {row["prompt"] for row in PROMPTS[:5]}

    def answer(request):
        is_failing = request.text in failing and request.body["temperature"]
        return status(400) if is_failing else "It is red. It is old. " * 20

    with OpenAIServer(answer) as server:
        flags = behind(server, "--num-samples", 2, "--shard-size", 4)
        broken = selfcheck(prompts, tmp_path / "run", *flags)
        gate = ("--max-errors", "100%", "--fail-if", "score > 100", "--retry-failed")
        gated = selfcheck(prompts, tmp_path / "run", *flags, *gate)
        failing.clear()
        mended = finished(prompts, tmp_path / "run", *flags, "--retry-failed")
        asked = len(server.requests)
        again = selfcheck(prompts, tmp_path / "run", *flags)

    assert (broken.exit_code, gated.exit_code, again.exit_code) == (1, 3, 2)
    assert "'ngram', there is no result: 5 of 8 outputs failed" in " ".join(gated.output.split())
    assert (mended.summary["rows"], mended.summary["failed"]) == (8 * 40, 0)
    assert (mended.summary["finished"], mended.summary["planned"]) == (True, 8)
    assert len(server.requests) == asked


def test_two_models_are_paired_by_prompt_though_their_sentences_differ(prompts, tmp_path):
    models = {
        "steady": lambda request: "It is red.",
        "wild": lambda request: f"It is {request.body['seed']}. " * (1 + len(request.text) % 3),
    }
    runs = []
    for name, model in models.items():
        with OpenAIServer(model) as server:
            runs.append(finished(prompts, tmp_path / name, *behind(server, "--num-samples", 3)))

    (change,) = compare_runs(*runs).groups[0].changes

    assert (change.verdict, change.pairs) == ("worse", 8)
    assert change.mean_b == pytest.approx(runs[1].samples()["score"].mean())


def test_an_interval_stays_on_the_scorers_scale(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", UNLABELLED[:3])
    with OpenAIServer(lambda request: "Yes" if "Orlec" in request.text else "No") as server:
        run = finished(data, tmp_path / "run", "--scorer", f"prompt:model=m,base_url={server.url}")

    score = run.summary["metrics"][0]
    assert 0 <= score["low"] < score["value"] < score["high"] == 1


def test_a_judge_that_cannot_be_read_is_counted_and_passes_no_gate(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", UNLABELLED[:3])
    with OpenAIServer(lambda request: "No." if "Orlec" in request.text else "Perhaps") as server:
        scorer = f"prompt:model=judge,base_url={server.url}"
        flags = ("--scorer", scorer, "--threshold", 0.5)
        result = selfcheck(data, tmp_path / "run", *flags, "--fail-if", "score > 2")
        run = finished(data, tmp_path / "run", *flags)
    sheet = invoke("export", run.path, "--format", "answers").stdout

    assert result.exit_code == 3
    # All 24 replies on two answers, and three on the sample that does not name the viaduct.
    counts = {"invalid": 2, "replies": 40, "unreadable_replies": 27}
    assert counts.items() <= run.summary["groups"][0].items()
    assert values(run)["unreadable"] == pytest.approx(27 / 40)
    assert values(run)["score"] > 0.5
    assert "Perhaps" in run.folder.report_path.read_text()
    assert run.samples().dropna(subset="flagged")["passage"].nunique() == 1
    unjudged = [row for row in csv.DictReader(sheet.splitlines()) if "no verdict" in row["error"]]
    assert [(row["passage_score"], row["flagged_sentences"]) for row in unjudged] == [("", "")] * 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"scorer": "nli"}, True),
        ({"model": "m"}, True),
        ({"model": "m", "backend": "openai", "base_url": "http://127.0.0.1:1"}, False),
    ],
)
def test_only_local_weights_ask_for_a_gpu(settings, expected):
    settings = {"data": "rows.csv", "scorer": "ngram"} | settings
    assert SelfcheckSettings.parse(settings).computes_locally is expected
