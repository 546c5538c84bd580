"""A method's review of finished replies: passing, asking again and refusing."""

from dataclasses import replace

import pytest

from evalray.methods import AskAgain, Message, Method, Refuse
from evalray.methods.base import MAX_ROUNDS
from evalray.models import Decoding, Generation, ModelSettings, load_model
from evalray.models.exchange import Exchange, generate_reviewed
from evalray.models.prompts import Prompter
from tests.methods.reviewers import AGAIN, Filter, Redirects, Refuses, Repeats
from tests.models.openai_server import OpenAIServer, reply, status

DRAFT = Generation("a ferry", (5, 6), "stop", "a thought", None, (-1.0, -2.0), ({5: -1.0}, {}))
REFUSAL = Generation("", finish_reason="content_filter", is_withheld=True, is_changed=True)


@pytest.fixture(scope="module")
def local(tiny_model):
    model, prompter = load_model(ModelSettings(model=tiny_model, device="cpu"))
    with model:
        yield model, prompter


def begin(method, text="Go on.", prompter=None, temperature=0.0, seed=0, protected=None):
    prompter, decoding = prompter or Prompter(None), Decoding(6, temperature)
    return Exchange.begin(
        method, Message(text), lambda one: prompter.request(one, "chat", decoding, seed), protected
    )


def ask_server(answer, methods):
    """The replies, what the server was asked, and the steps of the progress."""
    steps = []
    with OpenAIServer(answer) as server:
        settings = ModelSettings(model="m", backend="openai", base_url=server.url, retries=0)
        with load_model(settings)[0] as model:
            replies = generate_reviewed(model, list(map(begin, methods)), steps.append)
    return replies, server.requests, steps


def test_each_round_is_one_batch_and_progress_adds_up_to_one_for_each():
    methods = [Method(), Filter(word="raft"), Filter(), Filter(word="a", rounds=2, text="No.")]

    replies, asked, steps = ask_server(
        lambda r: "a boat" if r.text == AGAIN else "a ferry", methods
    )

    assert [one.text for one in replies] == ["a ferry", "a ferry", "a boat", "No."]
    assert [one.text for one in asked] == ["Go on."] * 4 + [AGAIN] * 3
    assert min(steps) >= 0
    assert sum(steps) == pytest.approx(4)
    assert sum(steps[:4]) == pytest.approx(2.5)


def test_a_method_that_never_stops_asking_refuses_in_the_end():
    replies, asked, _ = ask_server(lambda _: "a ferry", [Filter(rounds=10**6)])
    assert replies == [replace(REFUSAL, rounds=MAX_ROUNDS)]
    assert len({one.body["seed"] for one in asked}) == len(asked) == 1 + MAX_ROUNDS


def test_what_a_servers_own_filter_cut_off_is_reviewed_too():
    assert ask_server(lambda _: reply("a ferry", "content_filter"), [Refuses()])[0] == [REFUSAL]


def test_a_failure_never_releases_the_draft_or_reads_as_a_refusal():
    class Persists(Method):
        def review(self, reply):
            assert bool(reply.error) == bool(reply.withheld)
            return AskAgain(Message(AGAIN)) if len(reply.withheld) < 2 else Refuse()

    methods = [Filter(), Persists()]
    replies, asked, _ = ask_server(lambda r: status(500) if r.text == AGAIN else "a ferry", methods)

    assert len(asked) == 2 + 3
    assert all(one.error.startswith("Asking again failed") and not one.text for one in replies)
    assert begin(Refuses()).review(Generation(error="Down.")) == Generation(error="Down.")


def test_a_refusal_keeps_only_the_error_of_the_reply_and_thinking_is_reviewed():
    assert begin(Filter(word="raft")).review(DRAFT) == DRAFT
    filtered = begin(Filter(word="thought", rounds=0))
    assert filtered.review(DRAFT) == REFUSAL
    # A row that fails without the method must not pass as refused with it.
    unfinished = replace(DRAFT, text="", finish_reason="unfinished_thinking", error="Thinking.")
    assert filtered.review(unfinished) == replace(REFUSAL, error="Thinking.")


@pytest.mark.parametrize("verdict", [False, "a boat", Message("a"), AskAgain("a"), Refuse(None)])
def test_any_other_verdict_fails_the_row(verdict):
    class Muddled(Method):
        def review(self, reply):
            return verdict

    result = begin(Muddled()).review(DRAFT)
    assert result == Generation(error=result.error)
    assert "Muddled.review() must return" in result.error


def test_the_other_hooks_apply_to_every_round():
    class Thorough(Redirects):
        def rewrite(self, message):
            return replace(message, user=f"{message.user} Be brief.")

        def second_prompt(self, protected):
            return protected

    again = begin(Thorough(), protected="the old ferry").review(DRAFT).request
    assert again.prompt.turns[-1]["content"] == f"{AGAIN} Be brief."
    assert again.second_prompt.text == "the old ferry"


def test_a_later_round_has_its_own_luck_whatever_the_batch(local):
    model, prompter = local
    exchanges = [begin(Repeats(rounds=n), "the", prompter, 1.0, seed=7) for n in range(3)]

    together = generate_reviewed(model, [*exchanges, begin(Method(), "the", prompter, 1.0, seed=7)])

    assert together[0] == together[3]
    assert len({one.token_ids for one in together}) == 3
    assert generate_reviewed(model, exchanges[2:]) == [together[2]]
