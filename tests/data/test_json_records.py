import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.data import TEXT
from evalray.data.json_records import read_json
from evalray.data.layouts import ColumnMatcher
from evalray.errors import InputError

RECORDS = [{"text": "a", "spans": [{"text": "x"}]}, {"text": "b"}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        "\n\n".join(map(json.dumps, RECORDS)),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps({"version": 1.5, "authors": [{"name": "x"}], "data": RECORDS}, indent=1),
        '["a", null, "b",]',
    ],
)
def test_shapes(texts, content):
    assert texts("a.json", content) == ["a", "b"]


def test_one_record(texts):
    assert texts("a.json", '{"text": "a", "tags": [{"name": "x"}]}') == ["a"]
    assert texts("a.jsonl", json.dumps(RECORDS[0])) == ["a"]


def test_several_arrays_need_a_split(texts):
    content = json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]})
    assert texts("a.json", content, split="test") == ["b"]
    with pytest.raises(InputError, match=r"'train', 'test'\. Choose with --split"):
        texts("a.json", content)


def test_null_and_empty(texts):
    assert texts("a.jsonl", '{"text": null}\n{"text": ""}', [(TEXT,)]) == [None, ""]


def test_an_optional_key_may_first_come_late(read):
    content = '{"hint": "a", "truth": "b"}\n' * 99 + '{"hint": "a", "truth": "b", "text": "c"}'
    assert read("a.jsonl", content)[-1].values["text"] == "c"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3 is not valid JSON"),
        ('[{"text": "a"},\n{"text": "b"}', "ends too soon"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2 goes on after"),
        ("[1]", "item 1 is not a record"),
        ("[" * 100_000, "too deep"),
        ('[{"text": ["a", "b"]}]', "item 1: 'text' holds a list"),
        ('{"text": {"0": "a"}}', "'text' holds an object"),
        (json.dumps(RECORDS[0]), "--split NAME, or name it .jsonl"),
        ('{"body": "a"}\n' * 99 + '{"text": "b"}', "line 100 has 'text' where earlier"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read("a.json", content)


@settings(max_examples=30, deadline=None)
@given(
    values=st.lists(
        st.text('a"\\\n{é😀') | st.integers() | st.floats(allow_nan=False) | st.none(), min_size=1
    ),
    size=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
    wrapped=st.booleans(),
)
def test_chunk_boundaries_change_nothing(values, size, indent, wrapped):
    records = [{"text": value} for value in values]
    text = json.dumps({"n": 1234.5e-30, "rows": records} if wrapped else records, indent=indent)

    def chunks():
        return (text[start : start + size] for start in range(0, len(text), size))

    found = read_json(chunks, "a.json", ColumnMatcher([(TEXT,)], {}), None, may_wrap=True)
    assert [cells for _, cells in found] == records
