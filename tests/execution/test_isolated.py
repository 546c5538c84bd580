"""Every suite through Ray, in a network namespace of its own with loopback and no route out."""

import json
import re
import shlex
import subprocess

import pandas as pd
import pytest

import evalray
from tests import tiny
from tests.commands import EVALRAY, write_corpus, write_rows
from tests.suites.robustness.dimensions.making import make_masked_lm
from tests.suites.test_simple import QUIZ, ROWS
from tests.suites.validate.tasks import write_tasks

pytestmark = pytest.mark.cluster


def isolated(script, **options):
    """Every process that the script starts ends with it."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare, "bash", "-ec", f"ip link set lo up\n{script}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def audit(tmp_path_factory, tiny_model, tiny_encoder):
    """One audit, since starting Ray takes longer than any of its runs."""
    folder = tmp_path_factory.mktemp("isolated")
    corpus = str(write_corpus(folder / "corpus.jsonl", 6))
    nli = tiny.make_classifier(folder / "nli", ["contradiction", "neutral", "entailment"], 0, 512)
    victim = tiny.make_classifier(folder / "victim", ["negative", "positive"], window=512)
    tasks = str(write_tasks(tmp_path_factory.mktemp("tasks")))
    lengths = {"hint-words": 20, "truth-words": 20, "completion-len": 12}
    noise = {"dimension": ["typo", "synonym"], "degree": [0.2], "aug-num": 2}
    noise["synonym-lm"] = make_masked_lm(folder / "masked")
    (folder / "quiz.py").write_text(QUIZ)
    questions = str(write_rows(folder / "quiz.jsonl", ROWS))
    suites = {
        "takedown": {"data": corpus, "encoder": tiny_encoder, **lengths},
        "probe": {"data": corpus, "completion-len": 8, "method": ["none", "memfree:n=3"]},
        "memorization": {"data": corpus, "prefix-len": 30, "suffix-len": 30, "stride": 40},
        "validate": {"include-path": tasks, "benchmarks": ["expanded", "coded"]},
        "selfcheck": {"data": "example:prompts", "num-samples": 2, "max-tokens": 8}
        | {"scorer": ["ngram", f"nli:model={nli}"]},
        "conflicts": {"data": "example:conflicts", "filter": nli, "shots": 2},
        "robustness": {"model": victim, "data": "example:reviews", "no-chance-check": True} | noise,
        "own": {"suite": f"{folder}/quiz.py:Quiz:heat=1", "data": questions},
    }
    content = {"model": tiny_model, "device": "cpu", "limit": 4, "shard-size": 2, "suites": suites}
    (folder / "audit.yaml").write_text(json.dumps(content))
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "trace"]
    isolated(shlex.join([*trace, *EVALRAY, "audit", "audit.yaml", "-o", "ray"]), cwd=folder)
    return folder, content


def test_a_local_audit_contacts_nothing_but_loopback(audit):
    folder, _ = audit
    found = re.findall(r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"', (folder / "trace").read_text())
    addresses = {(four or six).removeprefix("::ffff:") for four, six in found}
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}


def test_every_suite_gives_on_ray_what_it_gives_inline(audit, monkeypatch):
    folder, content = audit
    monkeypatch.chdir(folder)
    inline = evalray.audit(content | {"executor": "inline"}, output=str(folder / "inline")).runs
    on_ray = evalray.open_audit(folder / "ray").runs
    assert len(on_ray) == len(content["suites"])
    for run, expected in zip(on_ray, inline, strict=True):
        assert run.summary["failed"] == 0
        pd.testing.assert_frame_equal(run.samples(), expected.samples(), atol=1e-4)
