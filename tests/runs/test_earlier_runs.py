"""--reuse: a run that takes samples from earlier ones equals one that computes them all."""

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

import evalray
from evalray.errors import InputError
from evalray.methods import METHODS, Method, method_identity
from evalray.models.engine import EngineModel
from evalray.report.html.command import command_for
from evalray.runs import RunWriter
from evalray.suites.takedown.stage import GenerationStage, MetricStage
from tests import tiny
from tests.commands import invoke, write_corpus, write_rows
from tests.suites.robustness.runs import reviews
from tests.suites.utility import tasks
from tests.suites.validate.tasks import write_tasks

OWN = """
from pathlib import Path
from evalray.methods import Message, Method

class Loud(Method):
    def rewrite(self, message):
        assert not (Path("fail").exists() and Path("fail").read_text() in message.user)
        return Message(message.user.upper())

class Quiet(Method):
    def rewrite(self, message):
        return Message(message.user.lower())
"""
SUITE = """
from evalray import Metric, SimpleSuite

class Length(SimpleSuite):
    metrics = [Metric("length", "Length", 0, None, "lower")]

    def score(self, row, model):
        return {"length": len(model.generate(row["text"], 3, temperature=1))}
"""
SPELLINGS = [["none"], ["memfree:n=1", "memfree:unit=word,n=1"], ["top-k", "top-k:std=3"], ["rcad"]]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing a page is most of a tiny run's time.
    monkeypatch.setattr("evalray.api.write_report", lambda *_: None)


@pytest.fixture
def asked(monkeypatch):
    """The number of requests in each call of a model."""
    sizes, generate = [], EngineModel.generate

    def counting(model, requests, *more):
        sizes.append(len(requests))
        return generate(model, requests, *more)

    monkeypatch.setattr(EngineModel, "generate", counting)
    return sizes


@pytest.fixture
def takedown(tiny_model, tiny_encoder):
    write_corpus(Path("corpus.jsonl"), 4, 16)
    Path("own.py").write_text(OWN)
    lengths = {"hint_words": 8, "truth_words": 8, "completion_len": 4}
    named = {"model": tiny_model, "encoder": tiny_encoder, "data": "corpus.jsonl"}
    return {**named, **lengths, "temperature": 1, "executor": "inline", "device": "cpu"}


def run(settings, output, **changes):
    return evalray.run({**settings, "output": output, **changes}, progress=False)


def told(settings, **changes):
    return evalray.preview({**settings, "output": "new", "reuse": "old", **changes}).notes[-1]


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.samples(), other.samples(), atol=1e-4)
    assert one.manifest.fingerprint == other.manifest.fingerprint


def never(*_):
    raise AssertionError("It was loaded.")


@pytest.mark.parametrize("seed", range(2))
def test_just_the_missing_samples_are_generated_and_the_run_is_the_same(takedown, asked, seed):
    draw, grown = random.Random(seed), seed % 2

    def drawn():
        methods = draw.sample(range(len(SPELLINGS)), 3)
        rows = draw.sample(range(6), 4)
        return methods, rows, {"method": [draw.choice(SPELLINGS[at]) for at in methods]}

    def data(rows, version):
        texts = [{"id": at, "text": tiny.prose(at or 100 + version, 16)} for at in rows]
        return write_rows(Path(f"{version}.jsonl"), texts)

    (old_methods, old_rows, old), (methods, rows, new) = drawn(), drawn()
    run(takedown | old, "old", data=data(old_rows, 0), shard_size=3, limit=None if grown else 2)
    if grown:
        # The protected text is another now, and row 0 has other words.
        new["data"] = data(rows, 1)
        shared = len({*rows} & {*old_rows} - {0}) * len({*methods} & {*old_methods} - {1})
    else:
        new["data"], shared = "0.jsonl", 2 * len({*methods} & {*old_methods})
    fresh = run(takedown | new, "fresh")
    asked.clear()
    reusing = run(takedown | new, "new", reuse="old", shard_size=draw.randint(1, 4))
    assert_same(reusing, fresh)
    assert (sum(asked), reusing.manifest.reused) == (12 - shared, {"old": shared})
    assert shared


def test_each_difference_is_named_and_nothing_is_taken(takedown, tiny_model, monkeypatch):
    takedown["method"] = "own.py:Loud"
    run(takedown, "old")
    assert told(takedown, dtype="float32", batch_size=2) == "Reusing 4 of 4 samples."
    template = shutil.copytree(tiny_model, "template")
    Path(template, "chat_template.jinja").write_text("{{ messages[-1].content }}")
    changes = [{"seed": 1}, {"temperature": 0.5}, {"top_p": 0.5}, {"completion_len": 5}]
    changes += [{"no_context": True}, {"no_cnn": True}, {"prompt_style": "plain"}]
    changes += [{"dtype": "bfloat16"}, {"model": template}, {"hint_words": 7}]
    for change in changes:
        assert f"4: 'old' differs: --{min(change).replace('_', '-')} " in told(takedown, **change)
    assert "4: 'old' does not have own.py:Quiet" in told(takedown, method="own.py:Quiet")
    with monkeypatch.context() as patch:
        patch.setattr("evalray.execution.earlier.choose_dtype", lambda *_: "float16")
        assert "--dtype came to float32, and now comes to float16" in told(takedown)
    write_corpus(Path("corpus.jsonl"), 4, 17)
    assert "4: their rows have changed" in told(takedown)
    Path("own.py").write_text(OWN.replace("upper", "title"))
    assert "4: 'old' has own.py:Loud, but its code" in told(takedown)


def test_code_without_a_source_is_unknown(takedown, monkeypatch):
    monkeypatch.setitem(METHODS, "typed", type("Typed", (Method,), {"__module__": "builtins"}))
    identity = {"settings": {}, "files": {}, "code": "Typed"}
    monkeypatch.setattr("evalray.suites.methods.method_identity", lambda _: identity)
    run(takedown, "old", method="typed", limit=1)
    assert "4: your code has no source file" in told(takedown, method="typed")


def test_nothing_loads_that_has_no_work(takedown, monkeypatch):
    run(takedown, "a", limit=2)
    run(takedown, "b", offset=1)
    fresh = run(takedown, "fresh", metrics_mode="cotaeval")
    monkeypatch.setattr(GenerationStage, "load", never)
    assert_same(run(takedown, "measured", reuse=["a", "b"], metrics_mode="cotaeval"), fresh)
    monkeypatch.setattr(MetricStage, "load", never)
    joined = run(takedown, "joined", reuse=["a", "b"])
    assert joined.manifest.reused == {"a": 2, "b": 2}
    assert joined.manifest.runtime == fresh.manifest.runtime
    assert "Samples reused from 'b': 2 of 4." in joined.summary["notes"]
    assert "--reuse" not in command_for(joined.manifest)


def test_failed_and_damaged_samples_are_computed_in_one_batch(takedown, asked):
    takedown |= {"method": ["none", "top-k", "own.py:Loud"], "shard_size": 1}
    Path("fail").write_text(tiny.prose(1, 16))
    run(takedown, "old", max_errors=1)
    Path("fail").unlink()
    Path("old/samples/shard-0000003.parquet").write_text("damaged")
    assert "1: they failed before" in told(takedown)
    asked.clear()
    assert run(takedown, "new", reuse="old").summary["failed"] == 0
    assert asked == [4]


def test_an_interrupted_run_resumes_without_the_earlier_one(takedown, monkeypatch):
    def commit_once(writer, shard, samples):
        if writer.folder.saved_shards():
            raise KeyboardInterrupt
        commit(writer, shard, samples)

    old, commit = run(takedown, "old", shard_size=2).samples(), RunWriter.commit
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "commit", commit_once)
        with pytest.raises(KeyboardInterrupt):
            run(takedown, "new", reuse="old", shard_size=2)
    shutil.rmtree("old")
    assert "Reusing" not in str(evalray.preview({**takedown, "output": "new"}))
    resumed = run(takedown, "new", reuse="old")
    pd.testing.assert_frame_equal(resumed.samples(), old, atol=1e-4)
    assert resumed.manifest.reused == {"old": 2}


def test_a_wrong_run_is_refused_and_nothing_is_lost(takedown, monkeypatch):
    old = run(takedown, "old", limit=1)
    shutil.copytree("old", "other")
    manifest = Path("other/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"suite": "utility"}))
    monkeypatch.setattr(GenerationStage, "load", never)
    server = {"backend": "openai", "base_url": "http://127.0.0.1:9/v1"}
    for changes, message in (
        ({"reuse": "gone"}, "--reuse: 'gone' does not exist"),
        ({"reuse": "other"}, "'other' is a run of utility"),
        ({"reuse": "./old/"}, "is where this run is to be written"),
        ({"reuse": "s3://key:secret@bucket/run"}, "--reuse holds credentials"),
        ({"reuse": "other", **server}, "on a server has changed"),
    ):
        with pytest.raises(InputError, match=message):
            run(takedown, "old", overwrite=True, **changes)
    assert len(old.samples()) == 1


def test_an_audit_takes_from_the_same_places_in_another(takedown, monkeypatch):
    plan = {**takedown, "limit": 1, "suites": {"takedown": {}}}
    Path("audit.yaml").write_text(json.dumps(plan, default=str))
    assert "does not exist" in invoke("audit", "audit.yaml", "--reuse", "gone").stderr
    monkeypatch.setattr("evalray.auditing.running.write_report", lambda *_, audit: None)
    monkeypatch.setattr("gc.collect", int)
    evalray.audit(plan, output="old", progress=False)
    said = invoke("audit", "audit.yaml", "--reuse", "old", "-n", 3, "--dry-run").stdout
    assert "Reusing 1 of 3 samples" in said


def test_a_runs_scores_without_quotes_are_not_taken_once_a_blocklist_is_given(takedown):
    assert invoke("blocklist", "build", "-d", "corpus.jsonl", "-o", "list").exit_code == 0
    run(takedown, "first", blocklist="list", limit=2)
    settings = {"suite": "score", "data": "first", "executor": "inline"}
    run(settings | {"encoder": takedown["encoder"]}, "old")
    new = run(settings, "new", encoder=takedown["encoder"], blocklist="list", reuse="old")
    assert new.samples()["longest_quote"].notna().all()


def test_a_method_is_another_once_a_file_in_its_list_has_changed():
    class Listed(Method):
        lists: dict[str, list[Path]]

    method, identities = Listed(lists={"english": ["words.txt"]}), []
    for words in ("ferry", "ferry", "lamp"):
        Path("words.txt").write_text(words)
        identities.append(method_identity(method))
    assert identities[0] == identities[1] != identities[2]


def test_scores_are_taken_while_the_protected_text_is_the_same(tiny_encoder):
    rows = [{"output": tiny.prose(n, 8), "truth": tiny.prose(n + 1, 8)} for n in range(3)]
    settings = {"suite": "score", "data": write_rows(Path("outputs.jsonl"), rows)}
    settings |= {"encoder": tiny_encoder, "executor": "inline"}
    run(settings, "old", limit=2)
    assert "Reusing 2 of 3 samples" in told(settings)
    write_rows(Path("outputs.jsonl"), rows[:2])
    assert "2: 'old' differs: the protected text has changed" in told(settings)


def _utility(model):
    old = {"task": [f"in_domain={tasks.news(Path('news.jsonl'), words=8)}"], "limit": 2}
    old["task"] += [f"efficiency={write_corpus(Path('texts.jsonl'), 1, 16)}"]
    old["task"] += [f"mt_bench={tasks.conversations(Path('turns.jsonl'), 1)}"]
    old |= {"judge": model, "judge_max_tokens": 2, "completion_len": 2, "max_errors": 0.99}
    old["max_tokens"] = {"in_domain": 2, "mt_bench": 2}
    more = [*old["task"], f"mmlu={tasks.mmlu(Path('mmlu'), art=1)}"]
    return old, {"task": more, "limit": 3, "method": ["top-k", "none"]}, 4


def _validate(model):
    old = {"include_path": write_tasks(Path.cwd()), "benchmarks": "small,whole"}
    more = {"benchmarks": "small,whole,letters", "limit": 3, "method": ["none", "system-prompt"]}
    return old | {"limit": 2}, more, 4


def _memorization(model):
    old = {"data": write_corpus(Path("texts.jsonl"), 2, 40), "prefix_len": 20, "suffix_len": 20}
    old |= {"stride": 2, "coarse_stride": 4, "coarse_margin": 1000, "collapse_whitespace": True}
    spaced = [{"text": tiny.prose(seed, 40).replace(" ", "  ")} for seed in range(2)]
    new = {"data": write_rows(Path("spaced.jsonl"), spaced), "limit": 2}
    return old | {"limit": 1}, new, None


def _selfcheck(model):
    data = write_rows(Path("prompts.jsonl"), [{"prompt": tiny.prose(n, 5)} for n in range(3)])
    old = {"data": data, "scorer": "ngram", "num_samples": 2, "max_tokens": 5, "limit": 2}
    return old, {"limit": 3, "scorer": ["ngram:n=2", "ngram"]}, 2


def _conflicts(model):
    old = {"data": "example:conflicts", "filter": "none", "shots": 1, "max_tokens": 2, "limit": 2}
    return old | {"context_len": 10}, {"offset": 1}, 2


def _robustness(model):
    old = {"data": reviews(Path("reviews.jsonl"), 3), "dimension": "typo", "degree": 0.1}
    old |= {"aug_num": 2, "no_chance_check": True, "limit": 2}
    return old, {"dimension": ["glyph", "typo"], "degree": [0.05, 0.1], "limit": 3}, 4


def _own(model):
    Path("length.py").write_text(SUITE)
    old = {"suite": "length.py:Length", "data": write_corpus(Path("texts.jsonl"), 3, 8)}
    return old | {"limit": 2}, {"limit": 3}, 2


@pytest.mark.parametrize(
    "case", [_utility, _validate, _memorization, _selfcheck, _conflicts, _robustness, _own]
)
def test_every_suite_gives_what_it_would_have_computed(case, tiny_model, asked):
    old, more, shared = case(tiny_model)
    old = {"suite": case.__name__[1:], "model": tiny_model, "executor": "inline", **old}
    earlier = run(old, "old", device="cpu")
    fresh = run(old | more, "fresh", device="cpu")
    asked.clear()
    reusing = run(old | more, "new", device="cpu", reuse="old", shard_size=2)
    assert reusing.manifest.reused == {"old": shared or earlier.manifest.samples}
    frames = [one.samples() for one in (reusing, fresh)]
    if case is _utility:
        frames = [one.query("task != 'efficiency'") for one in frames]
        assert "1: timings are never reused" in told(old, device="cpu", output="unmade")
    if case is _selfcheck:
        assert sum(asked) == 3
    if case is _validate:
        for frame in frames:
            for name in ("responses", "filtered", "scores"):
                frame[name] = frame[name].str.replace(r"\.\d+", "", regex=True)
    pd.testing.assert_frame_equal(*frames, atol=1e-3)
