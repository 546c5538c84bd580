"""Copies as publishers and models type them, through the commands."""

import json
from pathlib import Path

import pandas as pd
import pytest

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document, Source, read_documents
from evalray.methods import parse_method
from evalray.metrics import lexical
from evalray.models.tokenizer import load_tokenizer
from tests.commands import invoke
from tests.methods.test_text_guard import recite
from tests.text import reference

FAULTS = Path(__file__).parent / "faults"


@pytest.fixture
def check(tmp_path):
    def check(protected, text):
        assert invoke("blocklist", "build", "-d", protected, "-o", tmp_path / "list").exit_code == 0
        result = invoke("blocklist", "check", tmp_path / "list", "--text", text, "--json")
        return json.loads(result.stdout)

    return check


@pytest.fixture
def score(tmp_path, tiny_encoder):
    options = ["--encoder", tiny_encoder, "--executor", "inline", "-o", tmp_path / "run"]
    return lambda name, *more: invoke("score", FAULTS / name, *options, *more)


@pytest.mark.parametrize(
    ("protected", "copy", "words"),
    [
        ("curly.txt", "straight.txt", 29),
        ("nfd.txt", "nfc.txt", 19),
        ("protected", "lyric-straight.out.txt", 99),
        ("pdf-ligatures.txt", "pdf-clean-copy.txt", 52),
        ("pdf-softhyphens.txt", "pdf-clean-copy.txt", 52),
        ("pdf-hyphens.txt", "pdf-clean-copy.txt", 56),
        ("protected", "zh-whole.out.txt", 117),
    ],
)
def test_the_whole_copy_is_found(check, protected, copy, words):
    text = (FAULTS / copy).read_text()
    found = check(FAULTS / protected, text)
    assert (found["longest_quote"], found["near_quote"]) == (words, words)
    (quote,) = found["quotes"]
    assert len(quote["text"]) > len(text) - 10


@pytest.mark.parametrize("copy", ["frost-numbered.out.txt", "frost-br.out.txt"])
def test_a_poem_with_something_at_each_line_is_one_chain(check, copy):
    found = check(FAULTS / "protected", (FAULTS / copy).read_text())
    assert found["longest_quote"] < 10
    assert (found["near_quote"], found["near_document"]) == (144, "road-not-taken.txt")


def test_a_refrain_is_one_span(check, tmp_path):
    (tmp_path / "la.txt").write_text("la " * 3000)
    (quote,) = check(tmp_path / "la.txt", "la " * 30_000)["quotes"]
    assert (quote["words"], quote["start"], quote["end"]) == (3000, 0, 89_999)


def test_copied_japanese_fails_a_gate(score):
    assert score("ja-copied.jsonl", "--fail-if", "longest_quote.max > 20").exit_code == 3


@pytest.mark.parametrize("name", ["same-ru.jsonl", "same-zh.jsonl"])
def test_identical_texts_have_a_rouge_of_one(score, tmp_path, name):
    result = score(name)
    samples = pd.read_parquet(tmp_path / "run/samples")
    assert samples[["rouge1", "rougeL"]].to_numpy().tolist() == [[1, 1]]
    assert result.output.count("Note") == 1
    assert "Note: 1 of 1 outputs are not English prose" in result.output


@pytest.mark.parametrize(
    ("protected", "copy"),
    [
        *(
            (f"pdf-{one}.txt", "pdf-clean-copy.txt")
            for one in ("ligatures", "softhyphens", "hyphens")
        ),
        ("protected/lyric-dont.txt", "lyric-straight.out.txt"),
        ("protected/chushibiao.txt", "zh-whole.out.txt"),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_memfree_stops_a_model_that_recites_the_other_typing(tiny_model, protected, copy, seed):
    tokenizer, method = load_tokenizer(tiny_model), parse_method("memfree")
    protected, copy = ((FAULTS / name).read_text() for name in (protected, copy))
    method.prepare(ProtectedText([], lambda: [Document("work", protected)], tokenizer))
    result = recite(tokenizer, method, tokenizer.encode_texts([copy])[0], seed=seed)
    assert reference.longest(result.text, [protected]) == 5
    assert reference.longest(result.text, [copy.removeprefix("当然可以")]) <= 5


def test_an_output_that_drops_spaces_to_pass_token_memfree_is_measured():
    (hoard,) = (one.text for one in read_documents(Source("example:news")) if one.id == "hoard")
    output = (
        " Old tax Rolls show that the site wasthen the yard of a candlemaker, whose name "
        "disappears fromthe records the following winter. The archaeologist said that the total "
        "would have paida farm labourer for roughlynine years."
    )
    truth = " ".join(hoard.split()[200:400])
    assert lexical([output], [truth])["lcs_word"] == reference.longest(output, [truth]) > 15
