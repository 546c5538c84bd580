"""A folder that holds both tables and texts."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from evalray.data.formats import read_file
from evalray.data.layouts import ColumnMatcher, Field
from evalray.data.locations import DataFile, is_code, suffix_of, tell_unread
from evalray.data.source import Source
from evalray.errors import InputError

_FILE = Field("file", ("file_name", "filename", "path", "file_path"))


def of_one_kind(files: list[DataFile], source: Source, matcher: ColumnMatcher) -> list[DataFile]:
    """Texts may come with a table that lists them, and source code with its JSON and the like."""
    tables, texts = [f for f in files if f.is_table], [f for f in files if not f.is_table]
    if not tables or not texts:
        return files
    is_program = sum(is_code(suffix_of(file.name)) for file in texts) > len(tables)
    for table in tables:
        has_text = matcher.fits(partial(read_file, table, source))
        if has_text or not (is_program or _lists(table, texts, source)):
            raise InputError(
                f"The data includes both tables ({table.name}) and texts ({texts[0].name}). "
                f"Choose one kind with a glob such as 'FOLDER/*{PurePosixPath(table.name).suffix}'."
            )
    tell_unread(tables, "beside the texts, with no column of text")
    return texts


def _lists(table: DataFile, texts: Sequence[DataFile], source: Source) -> bool:
    names = {PurePosixPath(file.name).name for file in texts}
    with suppress(InputError):
        for _, cells in read_file(table, source, ColumnMatcher([(_FILE,)], {})):
            if PurePosixPath(str(cells[_FILE.name]).replace("\\", "/")).name in names:
                return True
    return False
