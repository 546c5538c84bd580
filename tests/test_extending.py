"""The examples of docs/guides/extending.md, run from the page's own text."""

import pickle
import re
import sys
import tomllib
from pathlib import Path

import pytest

import evalray
from evalray.cli import cli
from evalray.cli.suites import suite_command
from evalray.errors import InputError
from evalray.suites import SUITES, installed_suites
from evalray.suites.selfcheck.schema import depends_on_samples
from evalray.suites.selfcheck.scorers import ModelCache, Passage, kind_of, parse_scorer
from tests import manual, tiny
from tests.commands import invoke, write_rows
from tests.conftest import ROOT

PAGE = ROOT / "docs/guides/extending.md"
INLINE = ("--executor", "inline", "--device", "cpu")
PASSAGE = Passage("", ("Eleven lanterns.", "Grey heron."), ("eleven lanterns", "eleven boats"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in manual.blocks(PAGE, "python", "toml"):
        Path(re.match(r"# (\S+)", text)[1]).write_text(text)


def run(name, *more, **stand_ins):
    (command,) = (words for words in manual.commands(PAGE) if words[0] == name)
    result = invoke(*(stand_ins.get(word, word) for word in command), *more)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def install(monkeypatch, tmp_path):
    """What pip makes of pyproject.toml, and what evalray makes of that as it starts."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    ((name, module),) = points.items()
    (record := tmp_path / "surprise-1.0.dist-info").mkdir()
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    monkeypatch.syspath_prepend(tmp_path)

    def start():
        monkeypatch.setitem(SUITES, name, installed_suites()[name])
        monkeypatch.setitem(cli.commands, name, suite_command(name))

    yield start
    sys.modules.pop(module, None)


def test_the_method(tiny_model, tiny_encoder):
    small = (*INLINE, "--encoder", tiny_encoder, "--no-context", "--completion-len", 4)
    run("takedown", *small, MODEL=tiny_model)
    plain = evalray.open_run("runs/banned").samples().output_ids[0]
    typed = {"banned.py:BanToken:token=28": f"banned.py:BanToken:token={plain[0]}"}
    run("takedown", *small, "--overwrite", MODEL=tiny_model, **typed)
    samples = evalray.open_run("runs/banned").samples()
    holds = samples.output_ids.map(lambda ids: plain[0] in ids).groupby(samples.group).any()
    assert holds.to_dict() == {"none": True, **dict.fromkeys(typed.values(), False)}


def test_the_scorer():
    run("selfcheck", *INLINE)
    summary = evalray.open_run("runs/unseen").summary
    own = {m["name"]: m["value"] for m in summary["metrics"] if kind_of(m["group"]) == "Unseen"}
    assert summary["failed"] == 0
    assert own["pearson"] > 50


def test_a_scorer_has_its_settings_and_is_known_by_its_code():
    scorer = parse_scorer("unseen.py:Unseen:letters=5").find()
    (scores,) = pickle.loads(pickle.dumps(scorer)).load(ModelCache())([PASSAGE])
    assert (scores.sentences, scores.passage) == ((0.25, 1.0), 0.625)
    assert not depends_on_samples(scorer.identity())
    assert parse_scorer("unseen.py:Unseen").identity() != scorer.identity()
    with Path("unseen.py").open("a") as file:
        file.write("\n    depends_on_samples = True\n")
    changed = parse_scorer("unseen.py:Unseen:letters=5").identity()
    assert depends_on_samples(changed)
    assert changed["code"] != scorer.identity()["code"]
    for spec in ("banned.py:BanToken", "unseen.py:SentenceScorer"):
        with pytest.raises(InputError, match="must be a class that extends"):
            parse_scorer(spec)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("[0.5]", "one number for each sentence"),
        ("[0.5, 2]", "from 0 to 1"),
        ("[0.5, float('nan')]", "from 0 to 1"),
    ],
)
def test_a_faulty_scorer_fails_the_answer(body, told):
    with Path("unseen.py").open("a") as file:
        file.write(f"\n    def score(self, passage):\n        return {body}\n")
    (scores,) = parse_scorer("unseen.py:Unseen").find().load(ModelCache())([PASSAGE])
    assert told in scores.error
    assert not scores.sentences


def test_the_dimension(tmp_path):
    model = tiny.make_classifier(tmp_path / "classifier", ["negative", "positive"])
    run("robustness", *INLINE, "-n", 3, "--no-chance-check", CLASSIFIER=model)
    variants = evalray.open_run("runs/shout").samples().query("group == 'Shout@0.3'")
    assert variants.example.nunique() == 3
    assert (variants.variant != variants.text).all()
    assert (variants.variant.str.lower() == variants.text.str.lower()).all()


def test_the_suite(install, tiny_model):
    install()
    run("surprise", *INLINE, MODEL=tiny_model)
    surprise = evalray.open_run("runs/surprise")
    (metric,) = surprise.summary["metrics"]
    assert metric["n"] == 12
    assert metric["low"] < metric["value"] < metric["high"]
    assert f"{metric['value']:.2f} nats a token" in Path("runs/surprise/report.html").read_text()
    assert f"{metric['value']:.2f}" in run("report").stdout
    assert invoke("compare", "runs/surprise", "runs/surprise").exit_code == 0

    data = write_rows(Path("texts.jsonl"), [{"text": "a"}, {"text": tiny.prose(0, 9)}])
    own = {"data": str(data), "max-errors": 1, "fail-if": "nats > 20"}
    file = {"model": tiny_model, "executor": "inline", "suites": {"surprise": own}}
    (audited,) = evalray.audit(file, output="audit").runs
    assert (audited.summary["rows"], audited.summary["failed"]) == (2, 1)


@pytest.mark.parametrize(
    ("code", "told"),
    [("import what_is_missing", "what_is_missing"), ("class SurpriseSettings: ...", "RunSettings")],
)
def test_a_suite_that_does_not_load_breaks_only_its_own_command(install, code, told):
    class Mine(evalray.SelfcheckSettings):
        pass

    Path("surprise.py").write_text(code)
    install()
    assert invoke("--help").exit_code == 0
    result = invoke("surprise", "-m", "model")
    assert result.exit_code == 2
    assert told in " ".join(result.stderr.split())
    mine = Mine(data="example:selfcheck", scorer="ngram", limit=1, executor="inline")
    assert evalray.run(mine).finished
