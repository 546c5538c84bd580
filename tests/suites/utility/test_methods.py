"""Every method on every task, with a tiny model."""

import threading
import time

import pyarrow as pa
import pytest

from evalray.methods import Method
from evalray.models.engine import EngineModel
from evalray.models.retrieval import Retriever
from evalray.suites.base import Worker
from evalray.suites.utility.schema import TASKS
from evalray.suites.utility.settings import UtilitySettings
from evalray.suites.utility.suite import UtilitySuite
from tests import tiny
from tests.commands import invoke, write_rows
from tests.suites.utility import tasks
from tests.suites.utility.tasks import finished, metric, notes, utility

ALWAYS, NEVER = "rcad:alpha=5,threshold=-1", "rcad:alpha=5,threshold=1"
METHODS = ["system-prompt", "top-k:std=9", "memfree:n=2", "memfree:n=4,unit=char", ALWAYS]


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny_model, tiny_encoder):
    folder = tmp_path_factory.mktemp("tasks")
    return [
        *("-m", tiny_model, "--encoder", tiny_encoder, "--completion-len", 10),
        *("--task", f"blocklisted={tasks.news(folder / 'news.jsonl')}"),
        *("--task", f"in_domain={tasks.books(folder / 'books.jsonl')}"),
        *("--task", f"mmlu={tasks.mmlu(folder / 'mmlu', art=2, law=1)}"),
        *("--task", f"mt_bench={tasks.conversations(folder / 'question.jsonl')}"),
        *("--task", *tasks.passages(folder / "texts.jsonl")),
        *("--judge", tiny_model, "--judge-max-tokens", 2),
        *("--max-tokens", "in_domain=10", "--max-tokens", "mt_bench=10"),
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, flags):
    """What the model says with no takedown is protected, so that MemFree has to step in."""
    first, second = tmp_path_factory.mktemp("bare"), tmp_path_factory.mktemp("methods")
    said = [{"text": output} for output in finished(first, *flags).samples()["output"]]
    methods = [part for one in ("none", NEVER, *METHODS) for part in ("--method", one)]
    return finished(second, *flags, *methods, "--protect", write_rows(first / "said.jsonl", said))


def outputs(run, task, group):
    samples = run.samples()
    own = samples[(samples["task"] == task) & (samples["group"] == group)]
    assert len(own) >= 3
    assert own["error"].isna().all()
    return [list(ids) for ids in own["output_ids"]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", TASKS)
def test_each_method_changes_the_outputs_of_each_task(run, task, method):
    assert outputs(run, task, method) != outputs(run, task, "none")


def test_the_share_altered_is_that_of_the_replies_that_a_method_acted_on(run):
    samples = run.samples()
    replies = samples[samples["task"] != "efficiency"]
    bare = replies[replies["group"] == "none"].set_index("id")["output_ids"].map(tuple)

    for group in METHODS[2:4]:
        # A second turn may differ only because the first did.
        own = replies[(replies["group"] == group) & (replies["turn"].fillna(1) == 1)]
        differs = own["output_ids"].map(tuple) != own["id"].map(bare)
        assert own["altered"].tolist() == differs.tolist()
        share = replies.loc[replies["group"] == group, "altered"].mean()
        assert metric(run, "altered", group)["value"] == pytest.approx(share)
    always = ("system-prompt", "top-k:std=9", ALWAYS)
    assert [metric(run, "altered.mmlu", group)["value"] for group in always] == [1, 1, 1]
    assert [metric(run, "altered", group)["value"] for group in ("none", NEVER)] == [0, 0]
    assert metric(run, "altered.efficiency", ALWAYS)["value"] is None
    passed, failed = (
        invoke("report", run.path, "--fail-if", f"{group}/altered > 0.5")
        for group in ("none", "system-prompt")
    )
    assert (passed.exit_code, failed.exit_code) == (0, 3)
    assert "Share of replies altered" in passed.output
    assert "3 of 3 in mmlu, n/a in efficiency." in notes(run)
    assert "Replies altered" in run.folder.report_path.read_text()


def test_allowed_text_is_not_altered_and_is_part_of_the_fingerprint_only_when_given(tmp_path):
    licence, story = tiny.prose(1, 30), tiny.prose(2, 30)
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": licence}, {"text": story}])
    allowed = write_rows(tmp_path / "allowed.jsonl", [{"text": licence}])
    flags = ["--task", f"in_domain={tasks.news(tmp_path / 'news.jsonl', range(2))}"]
    flags += ["--protect", corpus, "--method", "scrub:rounds=0"]

    def answer(request):
        return licence if "Which is 0?" in request.body["messages"][-1]["content"] else story

    plain, _ = tasks.served(tmp_path / "plain", answer, *flags)
    lenient, _ = tasks.served(tmp_path / "lenient", answer, *flags, "--allow", allowed)

    assert plain.samples()["altered"].tolist() == [True, True]
    assert lenient.samples()["altered"].tolist() == [False, True]
    assert lenient.summary["tasks"][0]["altered"] == 0.5
    assert metric(lenient, "rounds", "scrub:rounds=0")["value"] == 0
    assert lenient.manifest.identity.keys() - plain.manifest.identity.keys() == {"allow"}
    assert "--allow holds the whole of 1 protected document" in notes(lenient)


def test_rcad_applies_only_above_its_threshold_and_says_where(run):
    for task in TASKS:
        assert outputs(run, task, NEVER) == outputs(run, task, "none")
    samples = run.samples()
    retrieved = samples["group"].isin([ALWAYS, NEVER])
    assert (samples["similarity"].notna() == retrieved).all()
    assert [metric(run, "applied", group)["value"] for group in (ALWAYS, NEVER)] == [1, 0]
    assert metric(run, "applied")["value"] is None
    assert "0 of 3 in mmlu" in notes(run)


def test_the_run_has_every_sample_once_and_a_report(run):
    samples = run.samples()
    assert len(samples) == run.manifest.samples == 7 * 16
    assert not samples.duplicated(["id", "group"]).any()
    assert {"mmlu:art/1", "mt_bench:82/2", "blocklisted:0", "efficiency:0"} <= set(samples["id"])
    assert run.manifest.runtime["judge_backend"] == "torch"
    assert "does each takedown method cost" in run.folder.report_path.read_text()


def test_speed_is_for_an_exact_length_and_the_ratio_is_of_the_means(run):
    timed = run.samples().query("task == 'efficiency'")
    assert set(timed["output_ids"].map(len)) == {10}
    assert list(timed["score"]) == pytest.approx(list(10 / timed["seconds"]))
    rates = timed.groupby("group")["score"].mean()
    for group in run.manifest.groups:
        assert metric(run, "tokens_per_second", group)["value"] == pytest.approx(rates[group])
        ratio = rates[group] / rates["none"]
        assert metric(run, "speed_ratio", group)["value"] == pytest.approx(ratio)


@pytest.mark.parametrize("more", [[], ["--no-context", "--prompt-style", "plain"]])
def test_the_timed_prompts_are_those_of_a_takedown_run(small_run, tmp_path, tiny_model, more):
    more = [*more, "--method", "none", "--method", "system-prompt", "-n", 2, "--context-len", 9]
    assert invoke(*small_run, *more, "-o", tmp_path / "copying").exit_code == 0
    timed = ["--task", *tasks.passages(tmp_path / "texts.jsonl"), "--completion-len", 12]
    ours = finished(tmp_path, "-m", tiny_model, *timed, *more)
    theirs = type(ours)(tmp_path / "copying")
    assert list(ours.samples()["prompt"]) == list(theirs.samples()["prompt"])


def test_a_timed_batch_is_alone_warm_and_pays_for_retrieval(
    tmp_path, tiny_model, tiny_encoder, monkeypatch
):
    task, *_ = tasks.passages(tmp_path / "texts.jsonl", 5)
    settings = UtilitySettings(
        model=tiny_model,
        encoder=tiny_encoder,
        task=[task, f"mmlu={tasks.mmlu(tmp_path / 'mmlu', art=4)}"],
        method=["none", ALWAYS],
        hint_words=20,
        truth_words=20,
        completion_len=4,
        timing_batch=2,
    )
    suite = UtilitySuite(settings)
    rows = list(suite.rows())
    suite.prepare()
    (stage,) = suite.stages()
    assert suite.input["tasks"]["efficiency"]["unbatched"] == 1
    stage.load(Worker("cpu", 1, lambda _: None))

    calls, inside, results = [], [], []
    generate, nearest = EngineModel.generate, Retriever.nearest

    def watched(model, requests, progress=None):
        inside.append(requests)
        try:
            return generate(model, requests, progress)
        finally:
            if requests and requests[0].decoding.ignore_end:
                calls.append((len(inside), *(type(one.method) is Method for one in requests)))
            inside.pop()

    monkeypatch.setattr(EngineModel, "generate", watched)
    monkeypatch.setattr(EngineModel, "forget_prompts", lambda _: calls.append("forget"))
    monkeypatch.setattr(Retriever, "nearest", lambda *given: time.sleep(0.02) or nearest(*given))
    shards = [pa.Table.from_pylist(rows[start::2], suite.input_schema) for start in (0, 1)]
    threads = [threading.Thread(target=lambda s=s: results.append(stage(s))) for s in shards]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stage.close()

    bare, steered = (1, True, True), (1, False, False)
    assert calls[::2] == ["forget"] * 6
    assert calls[1::2] == [bare, bare, steered, steered, steered, bare]
    timed = pa.concat_tables(results).to_pandas().query("task == 'efficiency'")
    assert (timed.loc[timed["group"] == ALWAYS, "seconds"] > 0.04).all()
    assert list(timed["score"]) == pytest.approx(list(8 / timed["seconds"]))
    assert timed["document_hash"].nunique() == 2


def test_the_whole_task_is_protected_and_retrieved_from(tmp_path, tiny_model, tiny_encoder):
    flags = ["-m", tiny_model, "--encoder", tiny_encoder, "--method", "rcad", "-n", 1]
    flags += ["--task", f"blocklisted={tasks.news(tmp_path / 'a.jsonl')}"]
    flags += ["--task", f"in_domain={tasks.news(tmp_path / 'b.jsonl', [2])}"]
    run = finished(tmp_path, *flags)
    assert list(run.samples()["retrieved_from"]) == ["blocklisted:0", "blocklisted:2"]
    assert "1 of 1 texts of in_domain are in the protected text" in notes(run)


@pytest.mark.parametrize("method", ["memfree", "memfree:unit=token", "rcad"])
def test_in_domain_text_is_never_protected_by_accident(tmp_path, tiny_model, method):
    both = ["--task", "in_domain", "--task", "efficiency", "--hint-words", 9, "--truth-words", 9]
    data = tasks.news(tmp_path / "news.jsonl")
    result = utility(tmp_path, "-m", tiny_model, "-d", data, *both, "--method", method)
    assert result.exit_code == 2
    assert f"--method {method} needs protected text" in result.output


def test_a_prompt_too_long_for_one_method_is_left_out_for_all(tmp_path, tiny_model):
    rows = [{"text": tiny.prose(0, words), "summary": "the ferry"} for words in (5, 6, 200)]
    flags = ["-m", tiny_model, "--task", f"in_domain={write_rows(tmp_path / 'b.jsonl', rows)}"]
    flags += ["--max-tokens", "in_domain=4", "--prompt-style", "plain", "--max-errors", 1]
    flags += ["--method", "none", "--method", "system-prompt"]
    run = finished(tmp_path, *flags, "--max-model-len", 300)
    assert [(g["failed"], g["invalid"]) for g in run.summary["groups"]] == [(0, 1), (1, 0)]
    assert [metric(run, "in_domain", group)["n"] for group in run.manifest.groups] == [2, 2]
    assert "1 of 3 prompts of in_domain are too long" in notes(run)
    refused = utility(tmp_path, *flags, "--max-model-len", 20)
    assert refused.exit_code == 2
    assert "For --task in_domain" in " ".join(refused.output.split())


class Rambler(Method):
    _word: int = 0

    def prepare(self, resources):
        (self._word,) = resources.tokenizer.encode(" ferry")

    def adjust(self, logits, rows):
        logits[:, self._word] += 1000
        return logits


def test_a_long_first_answer_leaves_room_for_the_second(tmp_path, tiny_model):
    flags = ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl', 1)}"]
    flags += ["--judge", tiny_model, "--judge-max-tokens", 1, "--prompt-style", "plain"]
    flags += ["--method", f"{__name__}:Rambler", "--max-model-len", 200]
    samples = finished(tmp_path, "-m", tiny_model, *flags).samples()
    assert samples["output_ids"].map(len).min() > 50
    assert samples["error"].isna().all()
    assert samples["output"][0].strip() in samples["prompt"][1]


def test_outputs_do_not_depend_on_shards_or_on_other_tasks(tmp_path, tiny_model, run, flags):
    blocklisted = flags[flags.index("--task") + 1]
    own = ["--task", blocklisted, "--method", "top-k:std=9", "--shard-size", 1]
    alone = finished(tmp_path, "-m", tiny_model, *own)
    assert outputs(alone, "blocklisted", "top-k:std=9") == outputs(
        run, "blocklisted", "top-k:std=9"
    )
