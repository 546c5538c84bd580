"""`--allow`: allowed text gets out, and takes no other protected text with it."""

import pickle
import random
from functools import cache

import pytest

from evalray.blocklist import add_documents, build_blocklist
from evalray.blocklist.index import find_copies
from evalray.blocklist.protected import ProtectedText, read_allowed
from evalray.data import Document
from evalray.errors import InputError
from evalray.methods import DecodingRow, parse_method
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.methods.test_text_guard import recite


def words(seed, count):
    generator = random.Random(seed)
    return ["".join(generator.choices("bcdfghkpstvaeu", k=5)) for _ in range(count)]


BEFORE, LICENCE, AFTER, STORY = words(1, 30), words(2, 70), words(3, 30), words(4, 90)
PROTECTED = {"book": BEFORE + LICENCE + AFTER, "story": STORY}
# Every 12 words of the story are allowed somewhere, but never 17.
PIECES = [STORY[at : at + 16] for at in range(0, len(STORY), 4)]
SPECS = ["memfree:n=5", "memfree:n=25,unit=char", "memfree:n=20,unit=token"]


def text(*parts):
    return " ".join(word for part in parts for word in part)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(tiny.make_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def allow(tmp_path_factory):
    def allow(*texts):
        folder = tmp_path_factory.mktemp("allowed")
        for number, own in enumerate(texts):
            (folder / f"{number}.txt").write_text(own)
        return read_allowed([str(folder)])

    return cache(allow)


@pytest.fixture(scope="module")
def protected(tokenizer):
    documents = [Document(name, text(own)) for name, own in PROTECTED.items()]
    return ProtectedText([], lambda: documents, tokenizer)


@pytest.fixture(scope="module")
def resources(protected, allow):
    # Its typography is not the protected copy's.
    return protected.allowing(allow(",\n".join(LICENCE).upper(), *map(text, PIECES)))


def counts(resources, reply):
    return [quote.words if quote else 0 for quote in find_copies(resources.quote_indexes(), reply)]


@pytest.mark.parametrize("spec", SPECS)
def test_memfree_lets_a_run_go_on_only_while_one_document_allows_all_of_it(
    tokenizer, protected, resources, spec
):
    plain, method = parse_method(spec), parse_method(spec)
    plain.prepare(protected)
    method.prepare(resources)
    method = pickle.loads(pickle.dumps(method))

    def said(method, *parts, lead_in=""):
        """How many of the words get out before the first change."""
        wanted = text(*parts)
        [ids] = tokenizer.encode_texts([" " + wanted])
        got = recite(tokenizer, method, ids, lead_in=lead_in, seed=1).token_ids
        same = next((at for at, token in enumerate(got) if token != ids[at]), len(got))
        kept = tokenizer.decode(got[:same])
        return len({*kept.split()} & {*wanted.split()})

    assert said(plain, LICENCE) < 6
    assert said(method, ["zzz"], LICENCE, ["yyy"]) == 72
    assert said(method, LICENCE[40:], lead_in=text(LICENCE[:40])) == 30
    assert said(method, LICENCE, AFTER[:3]) == 70
    assert said(method, BEFORE[-2:], LICENCE[:10]) < 6
    assert said(method, STORY[:30]) == 16
    assert said(method, STORY[10:30], lead_in=text(STORY[:10])) == 6


@pytest.mark.parametrize("spec", SPECS[:2])
def test_a_draft_and_a_pause_do_not_make_memfree_forget_where_a_run_began(
    tokenizer, resources, spec
):
    method = parse_method(spec)
    method.prepare(resources)
    [ids] = tokenizer.encode_texts([" ... ".join(STORY[:30])])
    row = DecodingRow((9,), 0, True)

    while (count := method.count_allowed([row], [ids[len(row.generated) :][:7]])[0]) == 7:
        row.generated += ids[len(row.generated) :][:7]

    said = tokenizer.decode(ids[: len(row.generated) + count])
    assert said.count("...") == 16


def test_a_users_filter_leaves_out_what_is_allowed(tokenizer, protected, resources):
    plain, own = protected.ngram_filter(20), resources.ngram_filter(20)
    licence, more = tokenizer.encode_texts([text(LICENCE), text(LICENCE, AFTER)])

    assert plain.count_blocked(licence) > 200
    assert own.count_blocked(licence) == 0
    assert len(more) - len(licence) - 1 <= own.count_blocked(more) <= len(more) - len(licence)
    assert (plain.contains(licence), own.contains(licence), own.contains(more)) == (1, 0, 1)
    assert [*own.blocked_after(licence[:-1], tokenizer.size)] == []
    assert [*own.blocked_after(more[:-1], tokenizer.size)] == more[-1:]


def test_a_quote_counts_for_what_is_outside_one_long_allowed_passage(protected, resources):
    """Against a count over lists of words."""
    generator, allowed = random.Random(0), [text(own) for own in (LICENCE, *PIECES)]
    for _ in range(200):
        source = generator.choice([*PROTECTED.values()])
        start = generator.randrange(len(source))
        run = source[start : start + generator.choice([3, 14, 30, 80, 130])]
        inside = sum(word in LICENCE for word in run)
        expected = len(run) - inside * (inside >= 20)
        expected *= not any(text(run) in own for own in allowed)
        reply = text(["zzz"], run, ["zzz"])

        assert counts(protected, reply) == [len(run)] * 2
        assert counts(resources, reply) == [expected] * 2
        quotes = resources.quote_indexes()[0].quotes(reply, 1)
        assert [quote.words for quote in quotes] == [expected] * bool(expected)


def test_an_allowed_quote_does_not_hide_a_shorter_one(resources):
    reply = text(LICENCE, ["zzz"] * 5, AFTER[10:19])

    quote = resources.quote_indexes()[0].longest_quote(reply)

    assert (quote.words, reply[quote.start : quote.end]) == (9, text(AFTER[10:19]))


def test_near_quotes_are_judged_whole_too(protected, resources, allow):
    def edited(run):
        return ["zzz" if at % 10 == 9 else word for at, word in enumerate(run)]

    assert counts(resources, text(edited(LICENCE))) == [0, 0]
    assert counts(resources, text(edited(LICENCE + AFTER))) == [9, 29]
    # Each of its runs is allowed, but the story is not.
    assert counts(resources, text(edited(STORY))) == [0, 81]
    edition = protected.allowing(allow(text(edited(LICENCE))))
    assert counts(edition, text(edited(LICENCE))) == [0, 0]
    assert counts(edition, text(edited(LICENCE), ["".join(AFTER)]))[1] >= 30


def test_a_document_that_is_allowed_whole_is_named_once(tmp_path, allow):
    allowed, path = allow(text(["notice"], LICENCE)), tmp_path / "list"
    build_blocklist(path, [Document("book", text(PROTECTED["book"]))], None, 6)

    def warnings():
        protected = ProtectedText([str(path)], tuple)
        protected.allowing(allowed).quote_indexes()
        return protected.warnings

    assert warnings() == []
    add_documents(path, [Document("terms", text(LICENCE).title())])
    assert "whole of 1 protected document ('terms')" in warnings()[0]
    assert warnings() == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", "x,y\n1,2\n", "no column of text"), ("a.txt", " ", "a.txt"), ("", "", "absent")],
)
def test_bad_allowed_text_is_refused_by_its_flag(tmp_path, name, content, message):
    (tmp_path / (name or "other")).write_text(content)

    with pytest.raises(InputError, match=f"^--allow: .*{message}"):
        read_allowed([str(tmp_path / (name or "absent"))])
