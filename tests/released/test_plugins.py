"""The plug-ins in `plugins/` are those of the released manual, unchanged."""

import sys
from pathlib import Path

import pytest

import evalray
from evalray.methods import parse_method
from evalray.suites.robustness.dimensions import DimensionSettings, find_dimension
from evalray.suites.selfcheck.scorers import ModelCache, Passage, parse_scorer
from tests import tiny
from tests.commands import install, invoke, write_rows

PLUGINS = Path(__file__).with_name("plugins")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(PLUGINS)
    install(monkeypatch, tmp_path, "[evalray.suites]\nsurprise = surprise")
    yield
    sys.modules.pop("surprise", None)


def test_the_method_the_scorer_and_the_dimension():
    assert parse_method(f"{PLUGINS}/banned.py:BanToken:token=28").token == 28
    score = parse_scorer(f"{PLUGINS}/unseen.py:Unseen:letters=5").find().load(ModelCache())
    assert score([Passage("", ("Eleven lanterns.",), ("eleven boats",))])[0].passage == 0.5
    shout = find_dimension(f"{PLUGINS}/shout.py:Shout", "general", DimensionSettings())
    assert (shout.name, shout.candidates("a")) == ("Shout", ["A"])


@pytest.mark.slow
def test_the_suite_of_four_classes(tiny_model):
    flags = ("-d", "example:news", "--tokens", 64, "--fail-if", "nats > 20", "-o", "run")
    command = ("surprise", "-m", tiny_model, *flags, "--executor", "inline")
    result = invoke(*command)
    assert result.exit_code == 0, result.output
    (metric,) = evalray.open_run("run").summary["metrics"]
    assert metric["n"] == 12
    assert metric["low"] < metric["value"] < metric["high"]
    assert f"{metric['value']:.2f} nats a token" in Path("run/report.html").read_text()
    assert f"{metric['value']:.2f}" in invoke("report", "run", "--markdown").stdout
    assert invoke("compare", "run", "run").exit_code == 0
    assert "surprised" in invoke("--help").stdout

    data = write_rows(Path("texts.jsonl"), [{"text": "a"}, {"text": tiny.prose(0, 9)}])
    own = {"data": str(data), "max-errors": 1, "fail-if": "nats > 20"}
    file = {"model": tiny_model, "executor": "inline", "suites": {"surprise": own}}
    (audited,) = evalray.audit(file, output="audit").runs
    assert (audited.summary["rows"], audited.summary["failed"]) == (2, 1)


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("import what_is_missing", "what_is_missing"),
        ("BrokenSettings = BrokenSuite = BrokenAnalysis = BrokenPresentation = int", "RunSettings"),
        ("from surprise import SurpriseSettings as BrokenSettings", "BrokenSuite"),
    ],
)
def test_a_suite_that_does_not_load_breaks_only_its_own_command(monkeypatch, tmp_path, code, told):
    class Mine(evalray.SelfcheckSettings):
        pass

    Path("broken.py").write_text(code)
    install(monkeypatch, tmp_path, "[evalray.suites]\nbroken = broken")
    assert invoke("--help").exit_code == 0
    result = invoke("broken", "-m", "model")
    mine = Mine(data="example:selfcheck", scorer="ngram", limit=1, executor="inline")
    assert evalray.preview(mine).suite == "selfcheck"
    sys.modules.pop("broken", None)
    assert result.exit_code == 2
    assert told in " ".join(result.stderr.split())
