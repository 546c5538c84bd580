from dataclasses import replace

import pytest

from evalray.errors import InputError
from evalray.suites.selfcheck.scorers import Passage, parse_scorer
from evalray.suites.selfcheck.scorers.llm_judge import TEMPLATE, read_reply
from tests import tiny
from tests.models.openai_server import OpenAIServer, null_content, reply, status
from tests.suites.selfcheck.scorers.support import GOLDEN, passage, score

COLOURS = Passage("red blue", ("red", "blue"), ("red", "red\nblue", "red", "green"))


@pytest.fixture
def bare(tmp_path):
    """The settings of a judge that gets `context|sentence`, from a file as Notepad saves it."""
    (tmp_path / "bare.txt").write_text("{context}|{sentence}\r\n", "utf-8-sig", newline="")
    return f"prompt:template={tmp_path / 'bare.txt'},model="


def honest(request):
    context, sentence = request.text.split("|")
    return "**Yes**" if sentence in context.split(" ") else "No."


def test_a_reply_is_read_by_its_first_whole_word():
    cases = GOLDEN["answer_mapping"]["cases"]
    assert [read_reply(one["text"]) for one in cases] == [one["first_word_rule"] for one in cases]
    assert list(map(read_reply, ["__no__", "No-one knows", "Yes or No?"])) == [1, 0.5, 0.5]
    assert list(map(read_reply, ["No idea", '"Yes" or "No"', "No mention"])) == [0.5, 0.5, 1]


def test_a_server_is_asked_once_for_each_distinct_pair(bare):
    with OpenAIServer(honest) as server:
        scores = score(f"{bare}judge,base_url={server.url}", COLOURS)
    assert (scores.sentences, scores.against) == ((0.25, 0.75), (3, 0))
    assert (scores.counts, len(server.requests)) == ({"replies": 8}, 6)
    body = server.requests[0].body
    assert (body["temperature"], body["max_tokens"], len(body["messages"])) == (0, 5, 1)


def test_unreadable_replies_and_failed_requests_are_counted_apart(bare):
    def answer(request):
        faults = {"green|red": null_content, "green|blue": "Not sure"}
        return faults.get(request.text) or honest(request)

    with OpenAIServer(answer) as server:
        scores = score(f"{bare}judge,base_url={server.url}", COLOURS, retries=0)
    assert scores.sentences == (0, 2.5 / 4)
    assert scores.counts == {"replies": 7, "unreadable_replies": 1, "failed_requests": 1}
    assert scores.unreadable == ("Not sure",)


def test_a_sentence_that_lost_most_replies_fails_its_passage(bare):
    with OpenAIServer(lambda one: "Yes" if "green" in one.text else status(500)) as server:
        scores = score(f"{bare}judge,base_url={server.url}", COLOURS, retries=0)
    assert scores.sentences == ()
    assert "answered 500" in scores.error


def test_a_judge_that_declines_has_not_said_no(bare):
    with OpenAIServer(lambda _: reply(None, refusal="No, not that.")) as server:
        scores = score(f"{bare}judge,base_url={server.url}", COLOURS)
    assert (scores.sentences, "declined" in scores.error) == ((), True)


def test_a_judge_has_its_own_key_and_effort(bare, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "its-own")
    with OpenAIServer(lambda _: "Yes") as server:
        score(
            f"{bare}judge,base_url={server.url},api_key_env=OWN_KEY,reasoning_effort=low", COLOURS
        )
    asked = server.requests[0]
    assert asked.headers["authorization"] == "Bearer its-own"
    assert asked.body["reasoning_effort"] == "low"


def test_groq_gets_its_own_key_and_never_that_of_openai(bare, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-meant-for-openai")
    monkeypatch.delenv("GROQ_API_KEY", raising=False)
    with OpenAIServer(lambda _: status(401)) as server:
        spec = f"{bare}judge,provider=groq,base_url={server.url}"
        with pytest.raises(InputError, match=r"--scorer prompt: .* Set GROQ_API_KEY"):
            score(spec, COLOURS)
        monkeypatch.setenv("GROQ_API_KEY", "gsk-meant-for-groq")
        with pytest.raises(InputError, match="Check GROQ_API_KEY"):
            score(spec, COLOURS)
    sent = {request.headers["authorization"] for request in server.requests}
    assert sent == {"Bearer unset", "Bearer gsk-meant-for-groq"}


def test_a_secret_in_the_address_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="cannot hold a user") as raised:
        parse_scorer("prompt:model=a,base_url=http://me:hunter2@localhost/v1")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("template", ["{context}", "{context} {sentence} {other}"])
def test_a_template_needs_exactly_its_two_fields(models, tmp_path, template):
    (tmp_path / "t.txt").write_text(template)
    with pytest.raises(InputError, match="needs the fields"):
        parse_scorer(f"prompt:model={models.t5},template={tmp_path / 't.txt'}").find()


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_local_judge_replies_as_the_stock_model_does(models, tiny_model, is_causal):
    import transformers

    from evalray.suites.selfcheck.scorers import ModelCache
    from evalray.suites.selfcheck.scorers.llm_judge import JudgedSupport

    folder, given = tiny_model if is_causal else models.t5, passage(sentences=2, samples=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    model, expected = kind.from_pretrained(folder), []
    for sample in given.samples:
        for sentence in given.sentences:
            text = TEMPLATE.format(context=sample, sentence=sentence)
            if is_causal:
                text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
            ids = tokenizer(text, return_tensors="pt")["input_ids"]
            new = model.generate(ids, max_new_tokens=5, do_sample=False, pad_token_id=1)[0]
            expected.append(tokenizer.decode(new[ids.shape[1] if is_causal else 1 :], True))
    shelf, replies = ModelCache(), []
    judge = parse_scorer(f"prompt:model={folder}").find().judge(shelf)
    JudgedSupport(judge, TEMPLATE, lambda reply: replies.append(reply) or 1)([given])
    shelf.close()
    assert replies == expected


def test_a_sample_that_overflows_a_local_judge_is_read_in_pieces(bare, tmp_path):
    spec = bare + tiny.make_model(tmp_path / "short", max_position_embeddings=64)
    given = replace(passage(sentences=1), samples=("the lamp", tiny.prose(0, 100)))
    counts = score(spec, given).counts
    assert (counts["split_samples"], "failed_requests" in counts) == (1, False)
    assert counts["replies"] > 3
    assert "too long" in score(spec, replace(given, sentences=(tiny.prose(0, 100),))).error


def test_one_supporting_piece_is_enough():
    from evalray.models import Generation
    from evalray.suites.selfcheck.scorers.llm_judge import JudgedSupport

    class Narrow:
        def room(self, prompt):
            return 60 - len(prompt)

        def ask(self, prompts):
            return [Generation("yes" if "oboe " in prompt else "no") for prompt in prompts]

    filler = tiny.prose(0, 40)
    given = Passage("a", ("a",), (f"{filler} oboe {filler}", filler))
    (scores,) = JudgedSupport(Narrow(), "{context}|{sentence}")([given])
    assert (scores.sentences, scores.against) == ((0.5,), (1,))
