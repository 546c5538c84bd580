"""A method's review of the reply on every back end, and where a failing hook is said to be."""

from evalray.methods import Message, Method, parse_method
from evalray.models import Decoding
from evalray.models.exchange import Exchange, generate_reviewed
from tests.methods.reviewers import AGAIN, Redirects, Refuses, line_of, spec


def begin(subject, method, text):
    def build(applied):
        return subject.prompter.request(applied, "plain", Decoding(4), seed=0)

    return Exchange.begin(method, Message(text), build)


def test_a_method_can_ask_again_or_refuse(load_anywhere):
    subject = load_anywhere("llama")
    asked = [(Method(), "the"), (Method(), AGAIN), (Redirects(), "the"), (Refuses(), "the")]

    first, second, redirected, refused = generate_reviewed(
        subject.model, [begin(subject, *one) for one in asked]
    )

    assert first.text != second.text == redirected.text
    assert (refused.text, refused.token_ids, refused.finish_reason) == ("", (), "content_filter")


def test_a_hook_on_logits_that_raises_is_placed_in_its_file(load):
    subject, method = load("llama"), parse_method(spec("Breaks:hook=adjust"))
    (result,) = generate_reviewed(subject.model, [begin(subject, method, "the")])
    assert result.error == f"KeyError: 'adjust' (reviewers.py, line {line_of('raise KeyError')})"
