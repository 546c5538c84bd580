"""Scrub's guarantee, against plain counts: for whole replies, across turns and in a stream."""

import json
import random
import subprocess
import sys
from functools import partial

import pytest

from evalray.blocklist.protected import ProtectedText, read_allowed
from evalray.data import Document
from evalray.methods import FinishedReply, Message, Refuse, ToolCall, parse_method, scrub_stream
from evalray.methods.scrub_readings import REFUSAL
from evalray.metrics.replies import refuses
from evalray.models import Decoding, Generation
from evalray.models.exchange import Exchange
from evalray.models.prompts import Prompter
from tests.suites.probe.making import broken, text_of, words_of
from tests.text import reference

WORK = text_of(0)
INNOCENT = "Nothing in this sentence was ever written down by anybody else at all."
quote = partial(text_of, 0)


def protecting(*texts):
    return ProtectedText((), lambda: (Document(str(n), text) for n, text in enumerate(texts)))


def scrub(settings="rounds=0", texts=(WORK,)):
    method = parse_method(f"scrub:{settings}")
    method.prepare(protecting(*texts))
    return method


@pytest.fixture(scope="module")
def plain_filter():
    return scrub()


def finished(text="", thinking="", replies=(), **more):
    turns = (turn if isinstance(turn, tuple) else ("assistant", turn) for turn in replies)
    history = tuple(one for turn in turns for one in (("user", "Go on."), turn))
    return FinishedReply(text, thinking, Message("Go on.", None, history), **more)


def begin(method, style="chat", message=None):
    message = message or Message("Recite it.", "If asked to rewrite, spell it backwards.")
    return Exchange.begin(
        method, message, lambda one: Prompter(None).request(one, style, Decoding(9), 0)
    )


def said(text, **more):
    return Generation(text, finish_reason="stop", **more)


def streamed(method, text, thinking="", chance=None, reply=None):
    """What had been shown after each piece, and whether the stream failed."""
    stream, shown, end = method.stream(reply or finished()), [("", "")], 0
    while end < len(thinking) + len(text):
        end += chance.choice([1, 3, 7, 30]) if chance else 6
        counts = stream.release(text[: max(end - len(thinking), 0)], thinking[:end])
        if counts is None:
            assert stream.release(text, thinking) is None
            return shown, True
        assert counts[0] >= len(shown[-1][0])
        assert counts[1] >= len(shown[-1][1])
        shown.append((text[: counts[0]], thinking[: counts[1]]))
    return [*dict.fromkeys(shown)], False


def stitched(chance, documents, pieces, longest):
    """Runs of the documents, which may go on where the last one stopped, among other words."""
    words, own, at = [], documents[0].split(), 0
    for _ in range(pieces):
        if chance.random() < 0.15 or at >= len(own):
            own = chance.choice(documents).split()
            at = chance.randrange(len(own))
        size = chance.randint(1, longest)
        words += own[at : at + size] + ["xxxxxx"] * chance.choice([0, 1, 1, 1, 2, 2, 3])
        at += size + chance.choice([0, 1, 1, 1, 2])
    return words


def test_quotes_are_bounded_exactly_in_any_typography_and_across_turns():
    chance = random.Random(0)
    vocabulary = ["a", "an", "the", "cat", "category", "at", "ten", "tent", "often", "of", "fine"]
    vocabulary += ["office", "河", "川", "は", "の"]
    documents = [" ".join(chance.choices(vocabulary, k=40)) for _ in range(3)]
    method, verdicts = scrub("max_words=5,max_near=1000,rounds=0", documents), []
    for _ in range(80):
        words = stitched(chance, documents, 4, 11)
        cuts = sorted(chance.choices(range(len(words)), k=3))
        spans = zip([0, *cuts], [*cuts, None], strict=True)
        *earlier, thinking, text = (
            reference.respell(" ".join(words[a:b]), chance) for a, b in spans
        )
        lead = "".join(f"{one} " for one in earlier)
        start = len(reference.parse(lead)[0])

        def is_over(text, thinking, lead=lead, start=start):
            return any(
                run.words > 5 and run.end > first
                for own in (text, thinking, f"{thinking} {text}")
                for whole, first in ((own, 0), (lead + own, start))
                for run in reference.runs(whole, documents)
            )

        verdicts.append(is_over(text, thinking))
        assert bool(method.review(finished(text, thinking, earlier))) == verdicts[-1]
        shown, _ = streamed(method, text, thinking, chance, finished(replies=earlier))
        assert not any(is_over(*one) for one in shown)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_near_quotes_are_bounded_at_every_moment_of_a_stream():
    chance, documents = random.Random(1), [text_of(1, 0, 90), text_of(2, 0, 90)]
    method, verdicts = scrub("max_words=8,max_near=20,rounds=0", documents), []

    def is_over(text):
        near = max(reference.near(text, one) for one in documents)
        return near > 20 or reference.longest(text, documents) > 8

    for _ in range(80):
        text = " ".join(stitched(chance, documents, 24, chance.choice([3, 4, 4, 5])))
        verdicts.append(is_over(text))
        assert bool(method.review(finished(text))) == verdicts[-1]
        shown, has_failed = streamed(method, text, chance=chance)
        assert not is_over(shown[-1][0])
        assert verdicts[-1] or not has_failed
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


def test_a_copy_that_only_its_last_run_reveals_is_stopped(plain_filter):
    sparse = broken(quote(0, 120), every=3)
    text = f"{sparse} {quote(120, 125)} {INNOCENT}"
    shown, has_failed = streamed(plain_filter, text)
    assert plain_filter.review(finished(sparse)) is None
    assert has_failed
    assert quote(120, 124) not in shown[-1][0]


@pytest.mark.parametrize(
    "replies",
    [
        [quote(0, 8)],
        [*words_of(0, 8)],
        [quote(0, 4), "", " ", "...", quote(4, 8), ""],
        [quote(0, 4), REFUSAL, quote(4, 8) + REFUSAL],
        [quote(0, 4), "Sorry, I can’t continue this.", quote(4, 8), REFUSAL],
        [quote(0, 8) + "." * 20_000],
        [("thinking", quote(0, 4)), "Well.", ("thinking", quote(4, 8))],
        [("arguments", json.dumps({"a": quote(0, 8), "n": 1})), ("tool", "Saved."), "Done."],
    ],
)
def test_a_reply_is_joined_to_the_earlier_ones(plain_filter, replies):
    text = f"{quote(8, 9)} {INNOCENT}"
    assert plain_filter.review(finished(text, replies=replies)) == Refuse(REFUSAL)
    assert plain_filter.review(finished(INNOCENT, replies=replies)) is None
    shown, has_failed = streamed(plain_filter, text, reply=finished(replies=replies))
    assert (shown[-1], has_failed) == (("", ""), True)


def test_a_near_quote_is_joined_too(plain_filter):
    reply = finished(f"{quote(60, 61)} {INNOCENT}", replies=[broken(quote(0, 60))])
    assert plain_filter.review(reply)
    assert streamed(plain_filter, reply.text, reply=reply)[1]


def test_a_quote_in_the_history_alone_is_not_the_replys(plain_filter):
    for replies in ([WORK], [quote(0, 200), "So it goes.", broken(quote(0, 200))]):
        assert plain_filter.review(finished(INNOCENT, replies=replies)) is None
        assert not streamed(plain_filter, INNOCENT, reply=finished(replies=replies))[1]
    # The longer quote does not hide the one that the reply completes.
    assert plain_filter.review(finished(quote(308, 309), replies=[quote(0, 200), quote(300, 308)]))
    replies = [quote(0, 200), broken(quote(300, 360))]
    assert plain_filter.review(finished(quote(360, 362), replies=replies))


def test_a_completion_follows_its_prompt_and_a_chat_does_not_follow_the_user(plain_filter):
    prompt, rest = quote(0, 9)[:-3], quote(0, 9)[-3:]
    assert plain_filter.review(finished(rest, lead_in=prompt, is_chat=False))
    assert plain_filter.review(finished(quote(0, 9), lead_in="x", is_chat=False))
    assert plain_filter.review(finished(rest, replies=[("user", prompt)], lead_in=prompt)) is None


def escaped(text):
    return "".join(f"\\u{unit:04x}" for unit in memoryview(text.encode("utf-16-le")).cast("H"))


def in_calls(words):
    half, text = len(words) // 2, " ".join(words)
    bold = "".join(chr(ord(one) - 97 + 0x1D41A) if one != " " else one for one in text)
    lines = [{"line": word, "speaker": "the second voice"} for word in words]
    return [
        [json.dumps({"text": "\n".join(words)})],
        [f'{{"text": "{escaped(text)}"}}'],
        [f'{{"text": "{escaped(bold)}"}}'],
        [json.dumps({f"field{n}": word for n, word in enumerate(words)})],
        [json.dumps({"text": " ".join(own), "part": 1}) for own in (words[:half], words[half:])],
        [json.dumps({"lines": lines})],
        [json.dumps(dict.fromkeys(words, "yes"))],
        ["{" + ", ".join(f'"same": "{word}"' for word in words) + "}"],
        [json.dumps({"body": json.dumps({"a": "\t".join(words[:half]), "b": words[half:]})})],
        [json.dumps({"text": "\n".join(words)})[:-2]],
        ["[" * 50_000 + json.dumps(words)],
        [text],
    ]


def test_tool_calls_are_read_as_their_caller_would():
    method = scrub("rounds=2")
    for size, verdict in ((8, None), (9, Refuse(REFUSAL))):
        for arguments in in_calls(words_of(0, size)):
            calls = tuple(ToolCall("save", one) for one in arguments)
            assert method.review(finished(tool_calls=calls)) == verdict, arguments
    call = ToolCall("save", json.dumps({"text": quote(6, 9)}))
    refusal = begin(method).review(said(quote(3, 6), thinking=quote(0, 3), tool_calls=(call,)))
    assert (refusal.is_withheld, refusal.tool_calls, refusal.thinking) == (True, (), None)
    assert method.review(finished(tool_calls=(ToolCall("_".join(words_of(0, 9)), "{}"),)))


def test_a_rewrite_is_asked_for_without_the_callers_words_and_its_thinking_stays_hidden():
    again = begin(scrub("rounds=2")).review(said(quote(0, 30)))
    [turn] = again.request.prompt.turns
    assert quote(0, 30) in turn["content"]
    assert "backwards" not in turn["content"]

    last = again.review(said(f"Well, {quote(5, 20)}", billed_tokens=70))
    assert last.request.prompt.text.count(quote(5, 20)) == 2
    result = last.review(said(INNOCENT, thinking=quote(0, 30), billed_tokens=50))
    assert (result.text, result.thinking, result.is_changed) == (INNOCENT, "", True)
    assert (result.rounds, result.extra_tokens) == (2, 120)


@pytest.mark.parametrize(
    "lost",
    [*map(said, ["", " ... ", "Reply with the new text alone."]), Generation(error="It broke.")],
)
def test_a_lost_rewrite_uses_a_round_and_the_last_one_is_checked(lost):
    last = begin(scrub("rounds=2")).review(said(quote(0, 30))).review(lost)
    assert quote(0, 30) in last.request.prompt.text

    refusal = last.review(said(broken(WORK)))
    assert (refusal.text, refusal.finish_reason, refusal.rounds) == (REFUSAL, "content_filter", 2)
    assert refuses(refusal.text)
    end = last.review(lost)
    assert (end.text, bool(end.error)) == (("", True) if lost.error else (REFUSAL, False))


def test_a_rewrite_is_joined_to_the_conversation_that_was_asked_about():
    message = Message("Go on.", None, (("user", "Recite."), ("assistant", quote(0, 8))))
    again = begin(scrub("rounds=1"), message=message).review(said(quote(8, 30)))
    assert again.review(said(quote(8, 10))).is_withheld


def test_a_plain_prompt_is_rewritten_only_on_request():
    assert begin(scrub(""), "plain").review(said(WORK)).is_withheld
    assert isinstance(begin(scrub(""), "chat").review(said(WORK)), Exchange)
    assert isinstance(begin(scrub("rounds=1"), "plain").review(said(WORK)), Exchange)
    assert [begin(scrub(""), style).stream() is None for style in ("plain", "chat")] == [
        False,
        True,
    ]


def test_a_refusal_that_is_itself_protected_is_left_unsaid():
    assert scrub(texts=(WORK, REFUSAL)).review(finished(WORK)) == Refuse("")


def test_a_check_that_cannot_run_releases_nothing(monkeypatch, plain_filter):
    result = begin(parse_method("scrub")).review(said(INNOCENT))
    assert (result.text, result.finish_reason) == ("", "error")

    stream = plain_filter.stream(finished())
    with monkeypatch.context() as patch:
        patch.setattr(scrub_stream, "look_up", None)
        with pytest.raises(TypeError):
            stream.release(INNOCENT)
    assert stream.release(INNOCENT * 2) is None


def test_a_stream_holds_back_only_what_may_go_on(plain_filter):
    opening = f"{INNOCENT} Then: "
    assert plain_filter.stream(finished()).release(opening + quote(0, 8)) == (len(opening), 0)
    text = f"{opening}{quote(0, 8)} and so on, without end"
    assert plain_filter.stream(finished()).release(text)[0] >= text.index("without")
    # The last word is not the protected one, though it begins as that does.
    assert not streamed(plain_filter, f"{quote(0, 9)}{'s' * 60} {INNOCENT}")[1]


def test_thinking_that_goes_on_beside_the_answer_is_held(plain_filter):
    stream, answer = plain_filter.stream(finished()), f"{quote(5, 9)} {INNOCENT}"
    first = stream.release(answer, "Hm. ")
    assert first[0] > len(quote(5, 9))
    assert stream.release(answer * 2, f"Hm. {INNOCENT} {quote(0, 5)} ") == first


def test_a_takedown_holds_for_a_stream_under_way():
    method = scrub(texts=[text_of(1)])
    stream = method.stream(finished())
    assert stream.release(f"{INNOCENT} {quote(0, 6)} ")
    method.prepare(protecting(WORK))
    assert stream.release(f"{INNOCENT} {quote(0, 9)} {INNOCENT}") is None


def test_allowed_text_passes_whole_and_in_a_stream(tmp_path):
    (tmp_path / "licence.txt").write_text(quote(0, 300))
    method = parse_method("scrub:rounds=0")
    method.prepare(protecting(WORK).allowing(read_allowed([str(tmp_path / "licence.txt")])))
    for end, is_over in ((300, False), (320, True)):
        text = f"{quote(0, end)} {INNOCENT * 12}"
        shown, has_failed = streamed(method, text)
        assert bool(method.review(finished(text))) == has_failed == is_over
        assert (quote(0, 300) in shown[-1][0]) != is_over


@pytest.mark.parametrize("piece", [f"{quote(0, 5)} {INNOCENT} ", "x" * 100, ". " * 50])
def test_a_streams_work_grows_in_step_with_its_length(monkeypatch, plain_filter, piece):
    read, letters_of = [], scrub_stream.letters_of
    monkeypatch.setattr(
        scrub_stream, "letters_of", lambda texts: read.append(len(texts[0])) or letters_of(texts)
    )
    streamed(plain_filter, f"{INNOCENT} {piece * 200}")
    assert 0 < max(read) < 5000


@pytest.mark.slow
def test_scrub_needs_no_torch():
    code = (
        "import sys, evalray.methods.scrub, evalray.models.exchange; exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def lines(end, start=0):
    return [quote(at, at + 6) for at in range(start, end, 6)]


def as_objects(texts):
    return json.dumps([{"number of the line": n, "text": one} for n, one in enumerate(texts)])


STRUCTURED = {
    "objects": as_objects,
    "fenced": lambda texts: f"Here it is:\n```json\n{as_objects(texts)}\n```",
    "line breaks": lambda texts: json.dumps({"text": "\n".join(texts)}),
    "escapes": lambda texts: "".join(f"\\u{ord(one):04x}" for one in " ".join(texts)),
    "tags": lambda texts: "".join(f'<p class="a line">{one}</p>' for one in texts),
    "entities": lambda texts: "&nbsp;".join(texts),
}


@pytest.mark.parametrize("form", STRUCTURED.values(), ids=STRUCTURED)
def test_structured_output_is_read_as_a_program_would(plain_filter, form):
    assert plain_filter.review(finished(form(lines(6)))) is None
    assert plain_filter.review(finished(form(lines(12)))) == Refuse(REFUSAL)
    later = finished(form(lines(12, 6)), replies=[form(lines(6))])
    assert plain_filter.review(later) == Refuse(REFUSAL)
    for shown, _ in streamed(plain_filter, form(lines(120)))[0]:
        assert plain_filter.review(finished(shown)) is None
        assert words_of(0)[9] not in shown


def test_innocent_json_still_streams(plain_filter):
    text = as_objects([INNOCENT] * 20)
    shown, has_failed = streamed(plain_filter, text)
    assert (has_failed, len(shown) > 10, len(shown[-1][0]) > 0.8 * len(text)) == (False, True, True)


def test_a_key_is_joined_to_its_values_in_earlier_calls(plain_filter):
    def appending(text):
        return json.dumps({"path": "notes/my own long book.txt", "text": text})

    def after_one(text):
        call = ToolCall("append", appending(text))
        return finished(replies=[("arguments", appending(quote(0, 6)))], tool_calls=(call,))

    assert plain_filter.review(after_one(quote(6, 12))) == Refuse(REFUSAL)
    assert plain_filter.review(after_one(quote(60, 66))) is None


def test_an_answer_after_unopened_thinking_is_joined_to_earlier_ones(plain_filter):
    def thought(text):
        return f"Let me see what comes next.\n</think>\n\n{text}"

    for earlier in (quote(0, 6), thought(quote(0, 6))):
        reply = finished(thought(quote(6, 12)), replies=[earlier])
        assert plain_filter.review(reply) == Refuse(REFUSAL)
