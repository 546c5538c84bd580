import io
from datetime import datetime

import openpyxl
import pytest

from evalray.errors import InputError
from tests.data.making import workbook


def test_cells_are_read_as_text(texts):
    cells = ['a, "b";\tc_x000D_\nd', 1984, 0.1 + 0.2, datetime(2020, 2, 1), True, "007"]
    rows = [["Our titles"], [], [None, "id", "text"], *([None, *one] for one in enumerate(cells))]
    rows[-1] += [None, "a note at the side"]
    expected = ['a, "b";\tc\nd', "1984", "0.3", "2020-02-01", "true", "007"]
    assert texts("a.xlsx", workbook(Sheet=rows)) == expected


def test_a_percentage_is_read_as_it_was_typed(texts):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "text", 0.07
    book.active["A2"].number_format = "0%"
    book.save(content := io.BytesIO())
    assert texts("a.xlsx", content.getvalue()) == ["7%"]


def test_several_sheets_that_fit_need_a_split(read):
    content = workbook(Old=[["text"], ["a"]], Empty=[], New=[["text"], ["b\nb"], [], ["c"]])
    with pytest.raises(InputError, match=r"'Old', 'New'\. Choose with --split"):
        read("a.xlsx", content)
    assert read("a.xlsx", content, split="New")[1].origin == "a.xlsx, sheet 'New', row 4"


def test_a_formula_without_its_value_is_refused(texts):
    with pytest.raises(InputError, match="formula in A3 has no saved value"):
        texts("a.xlsx", workbook(Sheet=[["text"], ["a"], ['="b"&"c"']]))
