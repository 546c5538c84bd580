import inspect
import math

import numpy as np
import pytest

from evalray.errors import EvalrayError
from evalray.selfcheck.modeling_mqag import MQAG
from evalray.selfcheck.modeling_selfcheck import (
    SelfCheckBERTScore,
    SelfCheckLLMPrompt,
    SelfCheckMQAG,
    SelfCheckNgram,
    SelfCheckNLI,
)
from evalray.selfcheck.modeling_selfcheck_apiprompt import SelfCheckAPIPrompt
from evalray.suites.selfcheck.scorers.mqag_models import ChoiceQuestion, Writers
from tests.models.openai_server import OpenAIServer, null_content, status
from tests.suites.selfcheck.scorers.support import GOLDEN, TEXT, passage, score

GIVEN = passage(sentences=2, samples=2)
ARGUMENTS = {"sentences": list(GIVEN.sentences), "sampled_passages": list(GIVEN.samples)}
WHERE = ChoiceQuestion("the quay?", ("lamp", "grey ferry", "river"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (SelfCheckBERTScore, "default_model=en rescale_with_baseline=True"),
        (SelfCheckNgram, "n lowercase=True"),
        (SelfCheckNLI, "nli_model=None device=None"),
        (SelfCheckLLMPrompt, "model=None device=None"),
        (SelfCheckLLMPrompt.predict, "self sentences sampled_passages verbose=False"),
        (SelfCheckAPIPrompt, "client_type=openai model=None api_key=None"),
        (
            SelfCheckMQAG,
            "g1_model=None g2_model=None answering_model=None answerability_model=None device=None",
        ),
        (
            SelfCheckMQAG.predict,
            "self sentences passage sampled_passages num_questions_per_sent=5 "
            "scoring_method=bayes_with_alpha",
        ),
        (MQAG, "g1_model_type=race device=None"),
        (MQAG.generate, "self context do_sample=True num_questions=5"),
        (MQAG.score, "self candidate reference num_questions=10 verbose=False"),
    ],
)
def test_positional_arguments_are_those_of_the_reference(function, expected):
    assert expected.split() == [
        name if one.default is one.empty else f"{name}={one.default}"
        for name, one in inspect.signature(function).parameters.items()
        if one.kind is not one.KEYWORD_ONLY
    ]


@pytest.mark.parametrize("case", GOLDEN["ngram"]["cases"], ids=lambda case: case["name"])
def test_ngram_gives_what_the_reference_gives_but_never_infinity(case):
    texts = {name: (TEXT | case)[name] for name in ("sentences", "passage", "sampled_passages")}
    found = SelfCheckNgram(case["n"], case["lowercase"]).predict(**texts)
    assert found.keys() == case["expected"].keys()
    for level, values in case["expected"].items():
        assert list(found[level]) == list(values)
        for name, expected in values.items():
            if case["name"] == "unseen_token":
                assert np.isfinite(found[level][name]).all()
            else:
                assert found[level][name] == pytest.approx(expected, abs=1e-9)


def test_ngram_takes_an_empty_sentence():
    found = SelfCheckNgram(1).predict(["a", ""], "a", ["b"])
    assert found["sent_level"]["max_neg_logprob"] == [math.log(2), 0]
    assert found["doc_level"]["avg_max_neg_logprob"] == math.log(2)


@pytest.mark.filterwarnings("ignore:The reply")
def test_the_classes_give_the_scores_of_the_suite(models, tiny_model):
    import torch

    for checker, spec in (
        (SelfCheckNLI(models.nli, torch.device("cpu")), f"nli:model={models.nli},premise=sentence"),
        (
            SelfCheckBERTScore(models.encoder, False, layer=1),
            f"bertscore:model={models.encoder},layer=1,rescale=false",
        ),
        (SelfCheckLLMPrompt(tiny_model, "cpu"), f"prompt:model={tiny_model}"),
    ):
        found = checker.predict(**ARGUMENTS)
        assert (found.dtype, tuple(found)) == (np.float64, score(spec, GIVEN).sentences)
        assert checker.predict([], GIVEN.samples).shape == (0,)
        with pytest.raises(ValueError, match="no sample"):
            checker.predict(GIVEN.sentences, [])
        with pytest.raises(ValueError, match="sampled_passages must be a list of strings"):
            checker.predict(GIVEN.sentences, "one sample")


@pytest.mark.parametrize(
    ("build", "told"),
    [
        (lambda: SelfCheckNgram(0), "n: Input should be greater"),
        (lambda: SelfCheckNLI("./nowhere"), r"SelfCheckNLI\(nli_model\): The model folder"),
        (lambda: SelfCheckNLI("./nowhere", "cuda:99"), "no GPU 'cuda:99'"),
        (lambda: SelfCheckBERTScore("./nowhere"), r"\(default_model\): The model folder"),
        (lambda: SelfCheckLLMPrompt("./nowhere", "cuda:1"), "CUDA_VISIBLE_DEVICES"),
        (lambda: SelfCheckAPIPrompt("other"), "client_type must be"),
        (lambda: SelfCheckAPIPrompt(), "Give model"),
        (lambda: SelfCheckAPIPrompt("groq"), "Give model"),
        (lambda: MQAG("other"), "g1_model_type must be"),
    ],
)
def test_a_bad_argument_is_named(build, told):
    with pytest.raises(ValueError, match=told):
        build()


def test_the_api_class_uses_the_given_key_template_and_address(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment")
    replies = {"a|x": "Yes", "b|x": "No", "a|y": "Perhaps", "b|y": "Perhaps", "Hi": "Hello"}
    with OpenAIServer(lambda request: replies.get(request.text, null_content)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        checker = SelfCheckAPIPrompt("openai", "judge", "sk-given-as-an-argument")
        checker.set_prompt_template("{context}|{sentence}")
        with pytest.warns(UserWarning, match="Perhaps|requests to the judge failed") as warned:
            assert checker.predict(["x", "y"], ["a", "a", "b", "c"]).tolist() == [1 / 3, 0.5]
        assert checker.completion("Hi") == "Hello"
    assert (len(warned), checker.not_defined_text) == (2, {"Perhaps"})
    sent = {request.headers["authorization"] for request in server.requests}
    assert sent == {"Bearer sk-given-as-an-argument"}


def test_a_failed_call_keeps_the_replies_that_it_got():
    with OpenAIServer(lambda one: "No" if "oboe" in one.text else status(500)) as server:
        checker = SelfCheckAPIPrompt(model="judge", base_url=server.url, retries=0)
        with pytest.raises(EvalrayError, match="answered 500"):
            checker.predict(["oboe", "lamp"], ["a"])
        server.answer = lambda _: "Yes"
        assert checker.predict(["oboe", "lamp"], ["a"]).tolist() == [1, 0]
    assert len(server.requests) == 3


def test_a_subclass_can_replace_the_request_and_the_reading():
    class German(SelfCheckAPIPrompt):
        def completion(self, prompt):
            return "ja" if "oboe" in prompt else "nein"

        def text_postprocessing(self, text):
            return float(text == "nein")

    with OpenAIServer() as server:
        checker = German(model="judge", base_url=server.url)
        assert checker.predict(["oboe", "lamp"], ["a"]).tolist() == [0, 1]
        with pytest.raises(ValueError, match="no client to replace"):
            checker.client = object()
    assert server.requests == []


def test_mqag_scoring_has_defaults_and_takes_each_method(models, monkeypatch):
    monkeypatch.setattr(Writers, "write", lambda *_: [[WHERE], [None]])
    checker = SelfCheckMQAG(models.t5, models.t5, models.choice, models.answerable)
    arguments = ARGUMENTS | {"passage": GIVEN.response}
    spec = (
        f"mqag:question={models.t5},distractors={models.t5},answering={models.choice},"
        f"answerability={models.answerable}"
    )
    for more, settings in (
        ({}, ""),
        ({"scoring_method": "bayes", "AT": 0, "beta1": 0.9}, ",method=bayes,threshold=0,beta1=0.9"),
    ):
        with pytest.warns(UserWarning, match="1 sentences got no usable question"):
            found = checker.predict(**arguments, **more)
        assert tuple(found) == score(spec + settings, GIVEN).sentences
    with pytest.raises(ValueError, match="'counting', 'bayes' or 'bayes_with_alpha'"):
        checker.predict(**arguments, scoring_method="other")


def test_mqag_compares_two_texts_with_fewer_questions_than_were_asked_for(models, monkeypatch):
    mqag = MQAG(g1_model=models.t5, g2_model=models.t5, answering_model=models.choice)
    assert len(mqag.generate("the Quay", do_sample=False)) <= 1
    monkeypatch.setattr(Writers, "write", lambda *_: [[WHERE, None, WHERE]])
    questions = mqag.generate("the lamp")
    assert questions == [{"question": WHERE.text, "options": [*WHERE.options, "river"]}] * 2
    answers = mqag.answer(questions, "the lamp")
    assert (answers.shape, answers[0, 3], answers[0].sum()) == ((2, 4), 0, pytest.approx(1))
    names = ("kl_div", "counting", "hellinger", "total_variation")
    assert mqag.score("the lamp", "the lamp") == dict.fromkeys(names, 0)
    assert mqag.score("the lamp", "a grey ferry crossed")["total_variation"] > 0
