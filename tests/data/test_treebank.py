import pytest

from evalray.data import Source, read_documents
from evalray.data.treebank import detokenize
from tests.commands import write_rows

CASES = {
    "-LRB- Wire -RRB- -- It 's over , he said .": "(Wire) -- It's over, he said.",
    "`` We ca n't , and we wo n't , '' they said .": "\"We can't, and we won't,\" they said.",
    "The keepers ' fee is $ 5 , up 10 % -LSB- sic -RSB- !": "The keepers' fee is $5, up 10% [sic]!",
    "I can not say ` maybe ' ; the U.S. 's turn": "I cannot say 'maybe'; the U.S.'s turn",
    "one .\ntwo ?\n\nthree": "one.\ntwo?\n\nthree",
}


@pytest.mark.parametrize(("spaced", "tidy"), CASES.items())
def test_treebank_spacing_is_undone_once(spaced, tidy):
    assert detokenize(spaced) == tidy
    assert detokenize(tidy) == tidy


@pytest.mark.parametrize(
    "text",
    ["She said, \"It's .5 of the '90s\" (twice).", "渡し船、正午。", "Wait ... for .NET", ""],
)
def test_ordinary_text_is_left_alone(text):
    assert detokenize(text) == text


def test_a_source_is_tidied_only_on_request(tmp_path):
    path = str(write_rows(tmp_path / "news.jsonl", [{"id": "a , b", "text": "It 's noon ."}]))
    [raw], [tidy] = (list(read_documents(Source(path, detokenize=on))) for on in (False, True))
    assert (raw.text, tidy.text, tidy.id) == ("It 's noon .", "It's noon.", "a , b")
