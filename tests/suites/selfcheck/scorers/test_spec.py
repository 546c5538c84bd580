import math
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from evalray.errors import InputError
from evalray.suites.selfcheck.scorers import (
    SCORER_COUNTS,
    SCORERS,
    ModelCache,
    Passage,
    parse_scorer,
)
from tests.suites.selfcheck.scorers.support import passage


def every_spec(models, causal):
    roles = ",".join(f"{role}={models.t5}" for role in ("question", "distractors", "answerability"))
    return [
        "ngram:n=2",
        f"bertscore:model={models.encoder},layer=2,baseline=0.5",
        f"nli:model={models.deberta}",
        f"mqag:{roles},answering={models.nli},questions=1",
        f"prompt:model={causal}",
        f"probability:model={causal},measure=entropy",
        f"semantic-entropy:model={models.deberta}",
    ]


@pytest.mark.parametrize("at", range(len(SCORERS)), ids=SCORERS)
def test_awkward_text_gets_a_score_in_range_or_an_error(models, tiny_model, at):
    scorer = pickle.loads(pickle.dumps(parse_scorer(every_spec(models, tiny_model)[at]).find()))
    sound = [
        Passage("Yes", ("Yes",), ("No", "", "Yes")),
        Passage("a. a.", ("a.", " ", "a."), ("a. a.", "?")),
        Passage("渡し船。Река 🙂", ("渡し船。", "Река 🙂"), ("船です。", "</s> {context} <s>")),
    ]
    broken = [Passage("", (), ("a", "b")), Passage(" ", (" ",), ("a", "b"))]
    alone = replace(passage(sentences=1), samples=("", " \n"))
    shelf = ModelCache()
    *found, lonely = scorer.load(shelf)([*broken, *sound, alone])
    shelf.close()
    assert [one.error for one in found] == ["The answer is empty."] * 2 + [None] * 3
    assert ("no sample" in (lonely.error or "")) == scorer.needs_samples
    low, high = scorer.range
    for one, scores in zip(sound, found[2:], strict=True):
        assert len(scores.sentences) == len(scores.against) == len(one.sentences)
        assert all(low <= value <= (high or 1e3) for value in (*scores.sentences, scores.passage))
        assert all(one.samples[sample] for sample in scores.against if sample is not None)
        assert scores.counts.keys() <= SCORER_COUNTS.keys()
    assert found[2].counts.get("empty_samples", 0) == scorer.needs_samples
    assert (found[3].sentences[1], found[3].counts["empty_sentences"]) == (low, 1)
    assert math.isfinite(found[3].passage)


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        ("bertscor", "Did you mean 'bertscore'"),
        ("ngram:n=0", "n: Input should be greater than or equal to 1"),
        ("ngram:2", "key=value"),
        ("ngram:size=2", "It takes n, pool, lowercase"),
        ("mqag:beta1=1", "beta1"),
        ("prompt:provider=openai", "add model=NAME"),
        ("prompt:provider=groq,model=a,gpu_mem=0.5", "a server decides gpu_mem"),
        ("nli:model=./nowhere", "--scorer nli:model: The model folder './nowhere' does not exist"),
        ("nli:model={encoder}", "not clear which are entailment"),
        ("bertscore:model={encoder}", "which layer .* 1 to 3"),
        ("bertscore:model={encoder},layer=4", "which layer"),
        ("bertscore:model={encoder},layer=2", "or rescale=false"),
        ("bertscore:model={t5},layer=1", "not an encoder"),
        ("probability:model={encoder}", "not a causal language model"),
        ("prompt:model={t5},template=nowhere.txt", "Cannot read the file nowhere.txt"),
        ("mqag:{writers},answering={encoder},answerability={t5}", "answering: give a multiple"),
        ("mqag:{writers},answering={t5},answerability={nli}", "with one output"),
    ],
)
def test_a_bad_spec_is_explained_before_weights_load(models, spec, told):
    writers = f"question={models.t5},distractors={models.t5}"
    with pytest.raises(InputError, match=told):
        parse_scorer(spec.format(**vars(models), writers=writers)).find()


def test_identity_follows_the_weights_and_the_settings_that_decide_scores(models, tmp_path):
    def identity(spec):
        return parse_scorer(spec).find().identity()

    (tmp_path / "moved").symlink_to(models.nli)
    usual = identity(f"nli:model={models.nli}")
    assert usual == identity(f"nli:premise=sample,model={tmp_path / 'moved'}")
    assert usual != identity(f"nli:model={models.deberta}")
    assert usual != identity(f"nli:model={models.nli},premise=sentence")
    judge, template = f"prompt:model={models.t5}", tmp_path / "template.txt"
    assert identity(judge) == identity(f"{judge},gpu_mem=0.3") != identity(f"{judge},max_tokens=9")
    template.write_text("{context} {sentence}")
    before = identity(f"{judge},template={template}")
    template.write_text("{context} {sentence}?")
    assert before != identity(f"{judge},template={template}")


def test_only_scorers_with_weights_want_an_accelerator():
    assert [name for name in SCORERS if not parse_scorer(name).wants_accelerator] == [
        "ngram",
        "probability",
    ]
    assert not parse_scorer("prompt:provider=groq,model=a").wants_accelerator


def test_parsing_and_the_classes_import_no_heavy_library():
    code = (
        "import sys, evalray.selfcheck\n"
        "from evalray.suites.selfcheck.scorers import SCORERS, parse_scorer\n"
        "list(map(parse_scorer, SCORERS))\n"
        "print(sorted({'torch', 'ray', 'spacy', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
