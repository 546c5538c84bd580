import numpy as np
import pytest

from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, Generation, ModelSettings, Prompt, load_model
from evalray.models.tokenizer import load_tokenizer
from evalray.suites.selfcheck.scorers import Passage, Tokens, tokens_of
from evalray.suites.selfcheck.scorers.sentences import sentence_spans
from tests import tiny
from tests.suites.selfcheck.scorers.support import GOLDEN, score

CASE = GOLDEN["probability_baselines"]
TOKENS = Tokens(CASE["tokens"], CASE["token_logprobs"], CASE["top_logprobs"])
WRITTEN = Passage("".join(CASE["tokens"]), tuple(CASE["sentences"]), tokens=TOKENS)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("pool=mean", "avg_logprob"),
        ("pool=max", "min_logprob"),
        ("measure=entropy5,pool=mean", "avg_entropy5"),
        ("measure=entropy", "max_entropy5"),
    ],
)
def test_scores_equal_the_authors(settings, name):
    scores = score(f"probability:{settings}", WRITTEN)
    assert scores.sentences == pytest.approx(np.abs(CASE["expected"][name]), abs=1e-9)


def test_the_passage_averages_tokens_for_a_mean_and_sentences_for_a_maximum():
    assert score("probability:pool=mean", WRITTEN).passage == pytest.approx(
        -np.mean(TOKENS.logprobs)
    )
    assert score("probability", WRITTEN).passage == pytest.approx((1.6 + 3.9) / 2)


def test_a_repeated_sentence_gets_its_own_tokens():
    texts = ["Go", ".", " Go", ". O", "", "é", "\n", "k"]
    assert sentence_spans(texts, ["Go.", "Go.", "Oé k", "é", "Stop"]) == [
        slice(0, 2),
        slice(2, 4),
        slice(3, 8),
        slice(4, 6),
        None,
    ]


@pytest.mark.parametrize(
    ("spec", "tokens", "told"),
    [
        ("probability", None, "Have a proxy read it"),
        ("probability:measure=entropy", Tokens(("a",), (-1,)), "lacks the log-probabilities"),
        ("probability", Tokens(("b",), (-1,)), "'a' is not in the answer"),
        ("probability", Tokens(("a",), (-np.inf,)), "NaN or infinite"),
    ],
)
def test_missing_probabilities_fail_the_passage(spec, tokens, told):
    assert told in score(spec, Passage("a", ("a",), tokens=tokens)).error


def test_generated_tokens_join_to_the_answer(tiny_model):
    model, prompter = load_model(ModelSettings(model=tiny_model, device="cpu"))
    prompt = prompter.build(Message("the ferry"), "chat")
    with model:
        (written,) = model.generate([GenerateRequest(prompt, Decoding(12, logprobs=5))])
    tokens = tokens_of(written, prompt, prompter.tokenizer)
    assert "".join(tokens.texts) == written.text
    assert [max(top) for top in tokens.top_logprobs] == list(tokens.logprobs)


def test_thinking_is_no_part_of_the_tokens(tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    thought, answer = tokenizer.encode_texts(["<think>渡し船</think>", "渡し船"])
    ids, logprobs = (*thought, *answer), (*[-9.0] * len(thought), *[-1.0] * len(answer))
    written = Generation("渡し船", ids, "stop", "渡し船", logprobs=logprobs)
    tokens = tokens_of(written, Prompt("a", (5,)), tokenizer)
    assert ("".join(tokens.texts), tokens.logprobs) == ("渡し船", (-1.0,) * len(answer))


def test_a_proxy_reads_the_answer_alone_after_a_start_token(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    sentences = ("the ferry crossed 渡", "船 the lamp")
    first, second = load_tokenizer(tiny_model).encode_texts(sentences)
    model = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    ids = torch.tensor([0, *first, *second])
    logs = model(ids[None]).logits[0, :-1].log_softmax(1)
    expected = {
        "surprisal": -logs[range(len(logs)), ids[1:]],
        "entropy": torch.distributions.Categorical(logits=logs).entropy().exp(),
        "entropy5": torch.distributions.Categorical(logits=logs.topk(5).values).entropy().exp(),
    }
    for measure, values in expected.items():
        spec = f"probability:model={tiny_model},measure={measure},pool=mean"
        means = [float(part.mean()) for part in values.split([len(first), len(second)])]
        found = score(spec, Passage("".join(sentences), sentences)).sentences
        assert found == pytest.approx(means, rel=1e-4)


def test_a_proxy_reads_a_long_answer_in_windows(tmp_path):
    folder = tiny.make_model(tmp_path, "gpt2", max_position_embeddings=16)
    sentences = (f"{tiny.prose(0, 5)}.", f"{tiny.prose(1, 50)}.")
    spec = f"probability:model={folder},pool=mean"
    whole = score(spec, Passage(" ".join(sentences), sentences))
    assert whole.sentences[0] == pytest.approx(
        score(spec, Passage(sentences[0], sentences[:1])).passage
    )
    assert whole.sentences[1] > 0
