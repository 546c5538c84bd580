import pytest

from evalray.errors import InputError
from tests.data.making import PACKERS


@pytest.mark.parametrize("suffix", PACKERS)
def test_every_stream_is_read_and_a_damaged_later_one_is_refused(texts, suffix):
    # Each stream is longer than one chunk of text.
    words = [f"w{n}" * 3000 for n in range(80)]
    first, second = (
        PACKERS[suffix]("".join(f'{{"text": "{word}"}}\n' for word in half).encode())
        for half in (words[:40], words[40:])
    )
    padding = bytes(20_000 * (suffix == ".xz"))
    assert texts(f"a.jsonl{suffix}", first + padding + second + padding) == words
    for damaged in (b"x" + second[1:], second[:-9]):
        with pytest.raises(InputError, match="cut short or damaged"):
            texts(f"b.jsonl{suffix}", first + damaged)
