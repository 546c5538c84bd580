"""Headers that pass their checksum, but are not what evalray writes."""

import json
import random
import struct
import zlib

import pytest

from evalray.blocklist import Blocklist, QuoteIndex
from evalray.blocklist.cache import open_store
from evalray.errors import InputError
from tests.fuzzing import SCALE, accepted, mutants

GONE = object()
ODD = [GONE, None, True, -1, 0, 1, 2**70, 0.5, float("nan"), "", "|u1", "O", "../x", [], {}, [[]]]


def split(content):
    end = 28 + int.from_bytes(content[20:24], "little")
    return content[28:end], content[end:]


def with_header(content, header):
    header += b" " * (-(28 + len(header)) % 64)
    sums = struct.pack("<II", len(header), zlib.crc32(header))
    return content[:20] + sums + header + split(content)[1]


def changed(content, place, value):
    holder = fields = json.loads(split(content)[0])
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    if value is GONE:
        del holder[place[-1]]
    return with_header(content, json.dumps(fields).encode())


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (key,)
            yield from ((key, *below) for below in places(value[key]))


def opened(path):
    manifest = open_store(path).read()
    ngrams, index = Blocklist.open(path).filter, QuoteIndex.open(f"{path}.index")
    assert manifest.n > 0
    assert manifest.next_rate > 0
    return ngrams.warning, [[*segment.names_and_hashes()] for segment in index.segments]


@pytest.mark.parametrize("which", ["list", "format 1", "manifest", "*.filter", "*.segment"])
def test_any_header_opens_with_the_same_documents_or_is_refused(small, path, format_1, which):
    file = path = format_1 / "roomy" if which == "format 1" else path
    if which not in ("list", "format 1"):
        file = next(path.with_name(f"{path.name}.index").glob(which))
    sound, rng = file.read_bytes(), random.Random(0)
    header = split(sound)[0]
    edits = [(place, value) for place in places(json.loads(header)) for value in ODD]
    contents = [changed(sound, *edit) for edit in rng.sample(edits, min(60 * SCALE, len(edits)))]
    pieces = [b'"', b"{", b"[" * 2000, b"\xff", b"9", b"-"]
    contents += [with_header(sound, one) for one in mutants([header], pieces, 10)]

    def reopened(content):
        file.unlink()  # what is mapped must not shrink
        file.write_bytes(content)
        return opened(path)[1]

    documents = opened(path)[1]
    for _, found in accepted(reopened, [sound, *contents]):
        assert which in ("manifest", "*.segment") or found == documents


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("body",), GONE),
        (("body", "arrays", "ngrams", "dtype"), "<i8"),
        (("body", "arrays", "ngrams", "length"), 0),
        (("body", "arrays", "prefixes", "offset"), 0),
        (("probes",), 0),
        (("n",), 0),
        (("unit",), GONE),
        (("index", "segments"), []),
    ],
)
def test_a_header_that_makes_no_sense_is_called_damaged(format_1, place, value):
    path = format_1 / "roomy"
    path.write_bytes(changed(path.read_bytes(), place, value))
    with pytest.raises(InputError, match="is damaged"):
        Blocklist.open(path)
