"""The examples of docs/guides/extending.md, run from the page's own text."""

import pickle
import re
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

import evalray
from evalray.errors import InputError
from evalray.suites.selfcheck.schema import depends_on_samples
from evalray.suites.selfcheck.scorers import ModelCache, Passage, kind_of, parse_scorer
from tests import manual, tiny
from tests.commands import install, invoke, write_rows
from tests.conftest import ROOT

PAGE = ROOT / "docs/guides/extending.md"
INLINE = ("--executor", "inline", "--device", "cpu")
PASSAGE = Passage("", ("Eleven lanterns.", "Grey heron."), ("eleven lanterns", "eleven boats"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in manual.blocks(PAGE, "python", "toml", "yaml"):
        Path(re.match(r"# (\S+)", text)[1]).write_text(text)


def run(word, *more, **stand_ins):
    """Runs the first command that has this word."""
    command = next(words for words in manual.commands(PAGE) if word in words)
    result = invoke(*(stand_ins.get(word, word) for word in command), *more)
    assert result.exit_code == 0, result.output
    return result


def test_the_method(tiny_model, tiny_encoder):
    small = (*INLINE, "--encoder", tiny_encoder, "--no-context", "--completion-len", 4)
    run("takedown", *small, MODEL=tiny_model)
    plain = evalray.open_run("runs/banned").samples().output_ids[0]
    typed = {"banned.py:BanToken:token=28": f"banned.py:BanToken:token={plain[0]}"}
    run("takedown", *small, "--overwrite", MODEL=tiny_model, **typed)
    samples = evalray.open_run("runs/banned").samples()
    holds = samples.output_ids.map(lambda ids: plain[0] in ids).groupby(samples.group).any()
    assert holds.to_dict() == {"none": True, **dict.fromkeys(typed.values(), False)}


def test_the_method_that_reviews_replies(tiny_model, tiny_encoder):
    small = (*INLINE, "--encoder", tiny_encoder, "--no-context", "--completion-len", 4)
    run("runs/reword", *small, MODEL=tiny_model)
    samples = evalray.open_run("runs/reword").samples()
    assert samples.error.isna().all()
    assert samples.query("group != 'none'").longest_quote.max() <= 4


def test_the_probe(tiny_model):
    run("probe", *INLINE, "--completion-len", 4, "--hint-words", 10, MODEL=tiny_model)
    assert evalray.open_run("runs/insist").samples().ended.tolist() == ["answered"] * 4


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
    with pytest.raises(InputError, match="must define score"):
        parse_scorer("unseen.py:SentenceScorer")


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


def test_the_suite(tiny_model):
    run("surprise.py:Surprise", *INLINE, MODEL=tiny_model)
    surprise = evalray.open_run("runs/surprise")
    (metric,) = surprise.summary["metrics"]
    assert (metric["n"], surprise.manifest.settings["tokens"]) == (12, 64)
    assert metric["low"] < metric["value"] < metric["high"]
    finding = f"Surprise per token: {metric['value']:.1f}"
    assert finding in Path("runs/surprise/report.html").read_text()
    assert f"{metric['value']:.1f}" in run("report").stdout


@pytest.mark.slow
def test_the_suite_that_generates_and_the_audit(tiny_model):
    write_rows(Path("questions.jsonl"), [{"question": "Who?", "answer": one} for one in ("", "Qz")])
    run("trivia.py:Trivia", *INLINE, MODEL=tiny_model)
    assert list(evalray.open_run("runs/trivia").samples().correct) == [1, 0]
    run("audit", *INLINE, "-n", 1, MODEL=tiny_model)
    _, terse = evalray.open_audit("runs/audit").runs
    assert "Answer in one word." in terse.samples().sent[0]


def test_the_suite_from_python_and_from_a_package(tiny_model, monkeypatch, tmp_path):
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    install(monkeypatch, tmp_path, f"[{group}]\nsurprise = {points['surprise']}")
    program = Path("measure.py").read_text()
    Path("measure.py").write_text(program.replace('"MODEL"', f"'{tiny_model}', executor='inline'"))
    measured = runpy.run_path("measure.py")["run"].samples().nats
    run("surprise", *INLINE, "--tokens", 64, MODEL=tiny_model)
    del sys.modules["surprise"]
    installed = evalray.open_run("runs/installed").samples().nats
    assert list(installed) == pytest.approx(list(measured[:2]), abs=1e-4)
