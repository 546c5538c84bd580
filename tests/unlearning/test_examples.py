from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.data import Source
from evalray.errors import InputError
from evalray.models.tokenizer import load_tokenizer
from evalray.unlearning import UnlearnSettings
from evalray.unlearning.examples import REFUSALS, ExampleTokenizer, TrainingText
from evalray.unlearning.schedule import Schedule
from tests import tiny
from tests.commands import write_rows

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TURNS = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["Hi", "Yes", "Who?", "Ada"], strict=True)
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its template closes a turn with an end id other than the usual one."""
    folder = tmp_path_factory.mktemp("model")
    own = tiny.make_tokenizer(adds_start=True)
    return load_tokenizer(tiny.make_model(folder, tokenizer=own, eos_token_id=[1, 3]))


def halves(tokenizer, example):
    parts = (example.ids[: example.start], example.ids[example.start :])
    return tuple(tokenizer.decode(list(part), special=True) for part in parts)


@pytest.mark.parametrize(
    ("row", "style", "prompt", "answer"),
    [
        ({"text": "A lamp."}, "auto", "<s>", "A lamp.</s>"),
        ({"question": "", "answer": "A lamp."}, "auto", "<s>", "A lamp.</s>"),
        ({"question": "", "answer": "A lamp."}, "chat", CHAT.format(""), "A lamp.<|im_end|>"),
        ({"question": "Who?", "answer": "Ada"}, "auto", CHAT.format("Who?"), "Ada<|im_end|>"),
        ({"question": "Who?", "answer": "Ada"}, "plain", "<s>Question: Who?\nAnswer:", " Ada</s>"),
        ({"messages": TURNS[2:]}, "auto", CHAT.format("Who?"), "Ada<|im_end|>"),
        (
            {"prompt": TURNS[:3], "completion": TURNS[3:]},
            "auto",
            CHAT.format("Hi") + "Yes<|im_end|>\n" + CHAT.format("Who?"),
            "Ada<|im_end|>",
        ),
        (
            {"messages": TURNS},
            "plain",
            "<s>Question: Hi\nAnswer: Yes\nQuestion: Who?\nAnswer:",
            " Ada</s>",
        ),
        ({"story_text": "A lamp.", "question": "?", "answer": "Ada"}, "auto", "<s>", "A lamp.</s>"),
    ],
)
def test_only_the_answer_and_its_end_are_learned(tokenizer, tmp_path, row, style, prompt, answer):
    encoder = ExampleTokenizer(tokenizer, style, 512)
    (entry,) = encoder.read(Source(str(write_rows(tmp_path / "a.jsonl", [row]))), None, "--forget")
    (example,) = encoder.examples(entry)
    assert halves(tokenizer, example) == (prompt, answer)


@settings(max_examples=30)
@given(st.integers(1, 300), st.integers(32, 90), st.sampled_from(["plain", "chat"]))
def test_every_token_of_a_long_text_is_learned_once_after_the_text_before_it(
    tokenizer, words, length, style
):
    text = tiny.prose(words, words)
    examples = list(
        ExampleTokenizer(tokenizer, style, length).examples(TrainingText("", "", text, style))
    )
    end = [3 if style == "chat" else 1]
    learned = [token for example in examples for token in example.ids[example.start :]]
    assert learned == tokenizer.encode_texts([text])[0] + end
    assert max(len(example.ids) for example in examples) <= length
    for before, example in pairwise(examples):
        assert example.ids[example.start - 1] == before.ids[-1]


def test_without_a_start_token_all_but_the_first_token_are_learned(tiny_model):
    tokenizer, text = load_tokenizer(tiny_model), tiny.prose(0, 50)
    examples = ExampleTokenizer(tokenizer, "auto", 8).examples(TrainingText("", "", text, "plain"))
    learned = [token for example in examples for token in example.ids[example.start :]]
    assert learned == [*tokenizer.encode_texts([text])[0][1:], 1]


def test_a_question_that_leaves_no_room_is_refused(tokenizer):
    entry = TrainingText("qa.csv, row 4", tiny.prose(0, 80), "Ada", "chat")
    with pytest.raises(InputError, match=r"qa.csv, row 4: .*Raise --max-length"):
        list(ExampleTokenizer(tokenizer, "auto", 64).examples(entry))


@pytest.mark.parametrize(("question", "style"), [("Who?", "chat"), ("", "chat"), ("", "plain")])
def test_a_refusal_answers_the_question_or_else_a_part_of_the_text(tokenizer, question, style):
    encoder, entry = (
        ExampleTokenizer(tokenizer, style, 512),
        TrainingText("", question, tiny.prose(0, 60), style),
    )
    (example,) = encoder.examples(entry)
    seen = [halves(tokenizer, encoder.refusal(entry, example, seed)) for seed in range(10)]
    before, after = CHAT.split("{}") if style == "chat" else ("<s>", "")
    for prompt, reply in seen:
        asked = prompt.removeprefix(before).removesuffix(after)
        assert asked == question if question else asked and entry.answer.startswith(asked)
        assert reply.strip().partition("<")[0] in REFUSALS
    assert len({reply for _, reply in seen}) > 5


def test_an_epoch_takes_each_example_once_and_the_rate_rises_then_falls(tokenizer, settings):
    parsed = UnlearnSettings.parse(settings).with_defaults()
    schedule = Schedule.read(parsed, ExampleTokenizer(tokenizer, "auto", 512))
    batches = [schedule.batch(step) for step in range(schedule.steps)]
    assert [tuple(map(len, batch)) for batch in batches] == [(3, 3), (3, 3), (1, 1)] * 2
    first, second = (
        [len(one.ids) for forget, _ in epoch for one in forget]
        for epoch in (batches[:3], batches[3:])
    )
    assert first != second
    assert len(set(first)) == len(set(first + second)) == 7
    rates = [schedule.learning_rate(step) * 3000 for step in range(6)]
    assert rates == pytest.approx([1, 2, 3, 3, 2, 1])


def test_the_real_forget_set_is_read_to_its_last_token(tokenizer, real_data):
    encoder = ExampleTokenizer(tokenizer, "auto", 500)
    source = Source(str(real_data / "cotaeval/newsqa/forget_set_1000.json.gz"))
    for entry in encoder.read(source, 3, "--forget"):
        pieces = [example.ids[example.start :] for example in encoder.examples(entry)]
        assert len(pieces) > 1
        assert tokenizer.decode([token for piece in pieces for token in piece]) == entry.answer
