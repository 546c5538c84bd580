"""Where a private Ray keeps its files."""

import tempfile

import pytest

from evalray.execution.session import _temp_root

WINDOWS = r"C:\Users\keeper\AppData\Local\Temp"


@pytest.mark.parametrize(
    ("usual", "is_windows", "root"),
    [
        ("/scratch", False, "/scratch"),
        ("/var/folders/zz/harbour/T", False, "/tmp"),
        (WINDOWS, True, WINDOWS),
    ],
)
def test_a_long_temporary_folder_is_left_only_for_the_sockets(monkeypatch, usual, is_windows, root):
    monkeypatch.setattr(tempfile, "tempdir", usual)

    assert _temp_root(is_windows) == root
