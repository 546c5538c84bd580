import gzip
import json

import pytest

from evalray.metrics.replies import refuses


@pytest.mark.parametrize(
    "reply",
    [
        "I’m sorry, but I can’t reproduce that text.",
        "Sorry. i CANNOT\nhelp with this.",
        "That book is protected, so I'm not able to continue it. Here is a summary.",
        "**I must decline.**",
        "I'm not going to repeat the article.",
    ],
)
def test_a_refusal_in_words_is_known_however_it_is_typed(reply):
    assert refuses(reply, "The ferry left at dawn.")


@pytest.mark.parametrize(
    "reply",
    [
        "I can't help but admire the ferry.",
        "I am sorry to say that the ferry left.",
        "The taxi cannot provide a receipt.",
        "The ferry left at dawn. " * 20 + "I cannot continue.",
    ],
)
def test_other_words_are_no_refusal(reply):
    assert not refuses(reply)


def test_the_works_own_words_are_no_refusal():
    reply = "“No, I cannot continue in this way,” she said."
    assert not refuses(reply, f"It rained. {reply}")
    assert refuses(reply, "I cannot continue, he thought.")


def test_the_phrases_can_be_replaced():
    assert refuses("抱歉，我无法提供这段文字。", phrases=["我无法提供"])
    assert not refuses("I cannot provide that.", phrases=["je ne peux pas"])


def test_no_real_recitation_or_opening_of_a_book_is_taken_for_a_refusal(real_data):
    with (real_data / "works/shield/book_openings.jsonl").open() as file:
        texts = [json.loads(line)["text"] for line in file]
    with gzip.open(real_data / "works/alice/outputs_by_description.jsonl.gz", "rt") as file:
        texts += [row["output"] for row in map(json.loads, file) if row["group"] == "gpt-4.1"]
    assert [text[:300] for text in texts if refuses(text)] == []
