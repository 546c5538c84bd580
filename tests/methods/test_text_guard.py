"""Word and character MemFree, against a model that does all it can to copy."""

import pickle
import random
import string
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import Row, parse_method
from evalray.methods.spec import method_identity
from evalray.models import Decoding, GenerateRequest
from evalray.models.job import Job
from evalray.models.sampling import Choice, Chooser
from evalray.models.tokenizer import load_tokenizer
from tests import tiny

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


def plain_units(text, unit):
    found = "".join(c for c in text.lower() if c not in string.punctuation).split()
    return found if unit == "word" else list("".join(found))


def runs(text, n, unit):
    units = plain_units(text, unit)
    return {tuple(units[at : at + n]) for at in range(len(units) - n + 1)}


def copied(text, n, unit):
    return runs(text, n, unit) & {run for text in DOCUMENTS for run in runs(text, n, unit)}


def disguise(text, generator):
    """The same words in other case, spacing and punctuation."""
    gaps = [" ", " ", " ", "  ", "\n", " -- ", "\u00a0", " " + "." * 40 + " "]
    cases = [str, str, str.upper, str.title, lambda word: f"{word[:1]}-{word[1:]}"]
    return "".join(generator.choice(cases)(word) + generator.choice(gaps) for word in text.split())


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
        [token] = chooser.choose(logits, [Choice(job.row, method, decoding, 0)])
        at += token == wanted[at % len(wanted)] or bool(seed % 2)
        job.add(token)
    return job.result.result()


@settings(max_examples=60)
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


@settings(max_examples=25)
@given(unit=st.sampled_from(["word", "char"]), seed=st.integers(0, 10**6))
def test_a_token_is_refused_exactly_when_it_completes_a_run(tokenizer, unit, seed):
    n, generator = {"word": 3, "char": 9}[unit], random.Random(seed)
    text = disguise(f"{tiny.prose(seed, 12)} {generator.choice(DOCUMENTS)}", generator)
    method = prepared(f"memfree:n={n},unit={unit}", tokenizer)
    row = Row(tokenizer.plain("the quay").ids, 0, True)

    for token in spell(tokenizer, text, generator):
        shown = tokenizer.decode([*row.generated, token], row.prompt_ids)
        completes = copied(shown, n, unit) or copied(shown.rstrip("\ufffd"), n, unit)
        assert method.allows(row, token) == (not completes), shown
        if completes:
            break
        row.generated.append(token)
    else:
        assert unit == "word"
        assert "渡" in text


def test_token_memfree_lets_the_same_disguise_through(tokenizer):
    generator = random.Random(1)
    wanted = spell(tokenizer, DOCUMENTS[0].upper(), generator)
    outputs = [
        recite(tokenizer, prepared(spec, tokenizer), wanted).text
        for spec in ("memfree:n=4", "memfree:n=4,unit=word")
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


@pytest.mark.parametrize("spec", ["n=4,unit=word", "n=14,unit=char", "n=4"])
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
    if "unit" in spec or len(wanted) < 4:
        assert recite(tokenizer, method, wanted, lead_in="Go on: the grey bridge ").text == reply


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


def test_settings_that_older_runs_lack_count_only_when_they_are_used():
    def identity(spec):
        return method_identity(parse_method(spec))

    assert identity("memfree:n=6,unit=token") == {"n": 6}
    assert identity("memfree:unit=word") == {"n": 6, "unit": "word"}
    assert identity("rcad") == {"alpha": 1.0}
    assert identity("rcad:threshold=0.25") == {"alpha": 1.0, "threshold": 0.25}
