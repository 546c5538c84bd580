import gzip

import pytest

from evalray.data import read_text, source
from evalray.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, end):
    (tmp_path / "a.txt").write_bytes(f"A café.{end}Two.{end}".encode(encoding))
    assert read_text(tmp_path / "a.txt") == "A café.\nTwo.\n"


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (rb"{\rtf1\ansi Be brief.}", "rich-text"),
        (b"PK\x03\x04", "Word"),
        (b"Be\0 brief.", "not plain text"),
        (b"Be brief. " * 20, "limit of 100 characters"),
        (gzip.compress(b"a"), "compressed"),
    ],
    ids=["rtf", "docx", "nul", "long", "gzip"],
)
def test_refusals(tmp_path, monkeypatch, content, told):
    monkeypatch.setattr(source, "TEXT_FILE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.txt is .*{told}"):
        read_text(tmp_path / "a.txt")


def test_a_home_folder_that_does_not_exist():
    with pytest.raises(InputError, match=r"Cannot read --synonyms ~words\.txt: No such file"):
        read_text("~words.txt", "--synonyms")
