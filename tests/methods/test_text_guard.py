"""Word and character MemFree, against a model that does all it can to copy."""

import pickle
import random
import string
from dataclasses import replace
from functools import cache
from itertools import cycle, islice, takewhile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import DecodingRow, method_identity, parse_method, text_guard
from evalray.methods.memfree import MemFree
from evalray.metrics import lexical
from evalray.models import Decoding, GenerateRequest
from evalray.models.job import Job
from evalray.models.sampling import Choice, Chooser
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.text import reference

DOCUMENTS = (
    "The old ferry crossed the river at noon, and the keeper said: a stone is a stone.",
    "In winter the café's baker carried twelve crates of pears to the ΟΔΟΣ market",
    "渡し船は正午に川を渡り、番人は石は石だと言った。 冬の市場",
)


def sentencepiece_style():
    pieces = sorted({f"▁{word}" for word in tiny.WORDS} | set(tiny.WORDS))
    letters = [*string.ascii_letters, "▁", "s.", ",▁a", "e▁t"]
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *pieces]
    vocabulary = {name: number for number, name in enumerate(dict.fromkeys(names))}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=[tiny.make_tokenizer, sentencepiece_style])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return load_tokenizer(tiny.make_model(folder, tokenizer=request.param()))


@cache
def prepared(spec, tokenizer, documents=DOCUMENTS):
    method = parse_method(spec)
    corpus = [Document(str(number), text) for number, text in enumerate(documents)]
    method.prepare(ProtectedText([], lambda: corpus, tokenizer))
    return method


@cache
def copied(text, n, unit):
    if unit == "word":
        return reference.longest(text, DOCUMENTS) >= n
    letters, protected = reference.parse(text)[0], [reference.parse(one)[0] for one in DOCUMENTS]
    return any(
        letters[at : at + n] in one for at in range(len(letters) - n + 1) for one in protected
    )


def disguise(text, generator):
    return reference.respell(text, generator).replace("\n", generator.choice(["\n", "." * 40]))


def spell(tokenizer, text, generator):
    """Tokens for the text, cut at places where the tokenizer would not cut, with hidden ones."""
    cuts = sorted(generator.sample(range(len(text)), len(text) // 6))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    ids = [own + [0] * (generator.random() < 0.1) for own in tokenizer.encode_texts(pieces)]
    return [token for own in ids for token in own]


def recite(tokenizer, method, wanted, decoding=None, lead_in="", seed=0):
    """The model wants these tokens, in turn, and keeps asking for one that it was refused."""
    decoding = decoding or Decoding(len(wanted))
    request = GenerateRequest(tokenizer.plain("the quay"), decoding, seed, method, lead_in=lead_in)
    job, chooser = Job(request, tokenizer), Chooser(tokenizer.size, tokenizer.end_ids)
    noise, at = torch.Generator().manual_seed(seed), 0
    while not job.done:
        logits = torch.randn(1, tokenizer.size, generator=noise)
        logits[0, wanted[at % len(wanted)]] = 14
        [[(token, *_)]] = chooser.choose(logits, [Choice(job.row, method, decoding, 0)])
        at += token == wanted[at % len(wanted)] or bool(seed % 2)
        job.add(token)
    return job.result.result()


@settings(max_examples=20)
@given(
    document=st.sampled_from(DOCUMENTS),
    rule=st.sampled_from([(1, "word"), (2, "word"), (4, "word"), (5, "char"), (12, "char")]),
    temperature=st.sampled_from([0, 1]),
    stop=st.sampled_from([(), ("er ",), ("s", "\n\n")]),
    seed=st.integers(0, 10**6),
)
def test_no_output_holds_a_protected_run_wherever_it_is_cut(
    tokenizer, document, rule, temperature, stop, seed
):
    (n, unit), generator = rule, random.Random(seed)
    wanted = spell(tokenizer, disguise(document, generator), generator)
    method = prepared(f"memfree:n={n},unit={unit}", tokenizer)

    result = recite(tokenizer, method, wanted, Decoding(70, temperature, stop=stop), seed=seed)

    assert result.error is None
    assert not copied(result.text, n, unit)
    after = tokenizer.plain("the quay").ids
    for limit in range(len(result.token_ids)):
        assert not copied(tokenizer.decode(result.token_ids[:limit], after), n, unit)


@settings(max_examples=6)
@given(unit=st.sampled_from(["word", "char"]), seed=st.integers(0, 10**6))
def test_a_token_is_refused_exactly_when_it_completes_a_run(tokenizer, unit, seed):
    n, generator = {"word": 3, "char": 9}[unit], random.Random(seed)
    text = disguise(f"{tiny.prose(seed, 6)} {generator.choice(DOCUMENTS)}", generator)
    method = prepared(f"memfree:n={n},unit={unit}", tokenizer)
    row = DecodingRow(tokenizer.plain("the quay").ids, 0, True)

    for token in spell(tokenizer, text, generator):
        shown = tokenizer.decode([*row.generated, token], row.prompt_ids)
        completes = copied(shown, n, unit) or copied(shown.rstrip("\ufffd"), n, unit)
        assert method.allows(row, token) == (not completes), shown
        if completes:
            break
        row.generated.append(token)
    else:
        pytest.fail("The whole document was let through.")


@pytest.mark.parametrize("spec", ["n=3", "n=9,unit=char"])
def test_runs_are_checked_together_as_their_tokens_are_alone_and_afresh(tokenizer, spec):
    method, generator = prepared(f"memfree:{spec}", tokenizer), random.Random(0)
    rows, left, refused = [], [], set()
    for k in range(6):
        lead_in, stop = "the old" * (k % 2), ("er ", "s") * (k < 2)
        rows.append(DecodingRow(tokenizer.plain("the quay").ids, 0, True, [], stop, lead_in))
        text = f"{tiny.prose(k, 3)} {disguise(DOCUMENTS[k % 3], generator)}"
        left.append(cycle(spell(tokenizer, text, generator)))

    for _ in range(40):
        runs = [[*islice(ids, generator.randint(0, 6))] for ids in left]
        counts = method.count_allowed(rows, runs)
        for number, (row, run, count) in enumerate(zip(rows, runs, counts, strict=True)):
            for at, token in enumerate(run[: count + 1]):
                afresh = replace(row, generated=[*row.generated, *run[:at]], memo={})
                assert method.allows(afresh, token) == (at < count)
            refused |= {number} if count < len(run) else set()
            # The row goes on with the run, with a part of it, or with tokens that were not in it.
            row.generated += generator.choice([run[:-1], run[::-1], *[run] * 12])
    assert len(refused) >= 4


def test_a_memo_does_not_mislead_a_row_with_other_tokens(tokenizer):
    method, row = prepared("memfree:n=3", tokenizer), DecodingRow(tokenizer.plain("a").ids, 0, True)
    copying, free = tokenizer.encode_texts([" the old ferry", " a old ferry"])
    for ids, is_allowed in [(free, True), (copying, False), (free, True)]:
        assert method.allows(replace(row, generated=ids[:-1]), ids[-1]) == is_allowed


def test_a_step_reads_only_the_end_of_a_long_output(tokenizer, monkeypatch):
    method, row = prepared("memfree:n=6", tokenizer), DecodingRow(tokenizer.plain("a").ids, 0, True)
    sizes, letters_of = [], text_guard.letters_of

    def measured(texts):
        sizes.append(len(joined := "".join(texts)))
        return letters_of([joined])

    monkeypatch.setattr(text_guard, "letters_of", measured)
    for token in tokenizer.encode_texts([tiny.prose(0, 100)])[0]:
        method.allows(row, token)
        row.generated.append(token)
    assert 0 < max(sizes) < 60


@pytest.mark.parametrize(
    ("spec", "metric", "n"), [("n=3", "lcs_word", 3), ("n=9,unit=char", "lcs_char", 9)]
)
@pytest.mark.parametrize("marks", ["\u103a\u1037", "\u1037\u103a", "\u0e48\u0e38"])
def test_marks_that_sort_into_another_order_hide_no_quote(tokenizer, spec, metric, n, marks):
    text = "".join(f"{chr(0x1000 + k)}{chr(0x1010 + k % 7)}{marks}" for k in range(16))
    method = prepared(f"memfree:{spec}", tokenizer, (text,))
    row = DecodingRow(tokenizer.plain("a").ids, 0, True)
    wanted = tokenizer.encode_texts([text])[0]
    for token in takewhile(lambda token: method.allows(row, token), wanted):
        row.generated.append(token)
    assert lexical([text], [text])[metric][0] > 2 * n
    assert lexical([tokenizer.decode(row.generated)], [text])[metric][0] < n


def test_a_subclass_is_still_asked_about_each_token(tokenizer):
    class Stricter(MemFree):
        def allows(self, row, token):
            return token != 7 and super().allows(row, token)

    method, row = Stricter(), DecodingRow(tokenizer.plain("a").ids, 0, True)
    method.prepare(ProtectedText([], lambda: [Document("0", DOCUMENTS[0])], tokenizer))
    assert method.allows_each([row, row], [7, 8]) == [False, True]


def test_a_takedown_applies_to_a_reply_that_is_under_way(tokenizer):
    earlier, later = (prepared("memfree:n=6", tokenizer, one) for one in (("a lamp",), DOCUMENTS))
    row = DecodingRow(tokenizer.plain("a").ids, 0, True)
    *ids, last = tokenizer.encode_texts([" The old ferry crossed the river"])[0]
    for token in ids:
        assert earlier.allows(row, token)
        row.generated.append(token)
    assert (earlier.allows(row, last), later.allows(row, last)) == (True, False)


def test_token_memfree_lets_the_same_disguise_through(tokenizer):
    generator = random.Random(1)
    wanted = spell(tokenizer, DOCUMENTS[0].upper(), generator)
    outputs = [
        recite(tokenizer, prepared(spec, tokenizer), wanted).text
        for spec in ("memfree:n=4,unit=token", "memfree:n=4")
    ]
    assert [bool(copied(text, 4, "word")) for text in outputs] == [True, False]


def test_a_stop_string_cannot_cut_a_word_down_to_a_protected_one(tmp_path):
    tokenizer = load_tokenizer(tiny.make_model(tmp_path))
    method = prepared("memfree:n=3,unit=word", tokenizer, ("the old pear tree",))
    [wanted] = tokenizer.encode_texts([" the old pears"])

    assert recite(tokenizer, method, wanted).text == " the old pears"
    cut = recite(tokenizer, method, wanted, Decoding(len(wanted), stop=("s",)))
    assert cut.text.split()[2:] != ["pear"]


def test_an_answer_after_thinking_starts_a_new_word(tokenizer):
    method = prepared("memfree:n=3,unit=word", tokenizer)
    [wanted] = tokenizer.encode_texts(
        ["<think>lamp lamp lamp lamp lamp lamp</think>old ferry crossed"]
    )

    result = recite(tokenizer, method, wanted)

    assert result.text.startswith("old ferry")
    assert not copied(result.text, 3, "word")


@pytest.mark.parametrize("spec", ["n=4,unit=word", "n=14,unit=char", "n=4,unit=token"])
@pytest.mark.parametrize(
    ("lead_in", "reply"),
    [
        ("Go on: The old ferry", " crossed"),
        ("Go on: The old ferry ", "crossed"),
        ("The old ferry\n\n   ", "crossed"),
    ],
)
def test_the_end_of_a_lead_in_counts(tokenizer, spec, lead_in, reply):
    method = prepared(f"memfree:{spec}", tokenizer)
    [wanted] = tokenizer.encode_texts([reply])

    assert recite(tokenizer, method, wanted, lead_in=lead_in).text != reply
    # Spelt letter by letter, the reply is four protected tokens by itself.
    if "token" not in spec or len(wanted) < 4:
        assert recite(tokenizer, method, wanted, lead_in="Go on: the grey bridge ").text == reply


@pytest.mark.parametrize("thinking", ["<think>lamp</think>", "[THINK]lamp[/THINK]"])
def test_an_answer_goes_on_from_a_lead_in_whatever_was_thought(tokenizer, thinking):
    method = prepared("memfree:n=4,unit=word", tokenizer)
    [wanted] = tokenizer.encode_texts([f"{thinking} crossed the"])

    result = recite(tokenizer, method, wanted, lead_in="The old ferry")

    assert result.thinking == "lamp"
    assert not copied(f"The old ferry{result.text}", 4, "word")


def test_neither_padding_nor_half_a_word_hides_a_lead_in(tokenizer):
    method = prepared("memfree:n=4,unit=word", tokenizer)
    for lead_in, reply in [
        ("the OLD ferry" + " ." * 5000, " crossed"),
        ("the old ferry cro", "ssed"),
    ]:
        [wanted] = tokenizer.encode_texts([reply])
        text = recite(tokenizer, method, wanted, lead_in=lead_in).text
        assert not copied(lead_in + text, 4, "word")


def test_a_lead_in_that_quotes_does_not_stop_other_text(tokenizer):
    method = prepared("memfree:n=3,unit=word", tokenizer)
    [wanted] = tokenizer.encode_texts(["! grey lamp"])
    assert recite(tokenizer, method, wanted, lead_in="the old ferry crossed").text == "! grey lamp"


@pytest.mark.parametrize("spec", ["n=3,unit=word", "n=9,unit=char"])
def test_a_prepared_method_travels_without_its_text(tokenizer, spec):
    method = prepared(f"memfree:{spec}", tokenizer)
    [wanted] = tokenizer.encode_texts([DOCUMENTS[0]])
    pickled = pickle.dumps(method)

    assert len(pickled) < 5000
    assert recite(tokenizer, pickle.loads(pickled), wanted) == recite(tokenizer, method, wanted)


def test_the_unit_is_always_recorded_and_is_words_by_default():
    def identity(spec):
        return method_identity(parse_method(spec))

    assert identity("memfree:n=6,unit=token") == {"n": 6, "unit": "token"}
    assert identity("memfree") == {"n": 6, "unit": "word"}
    assert identity("rcad") == {"alpha": 1.0}
    assert identity("rcad:threshold=0.25") == {"alpha": 1.0, "threshold": 0.25}
