import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.data import Source, hub
from evalray.data.cells import parse_cell
from evalray.data.questions import read_questions
from evalray.errors import InputError
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.conflicts.suite import Selection
from tests.commands import write_rows

BOTH = ("Mara Quill", "O'Dunn, Jr")
MARKED = "[DOC] [TLE] Oster [SEP] A town.[PAR]A ferry. "


def questions(path, **options):
    return list(read_questions(Source(str(path), **options)))


def one(tmp_path, **cells):
    row = {"question": "Who?", "context": "Text.", "answers": "x", **cells}
    return questions(write_rows(tmp_path / "rows.jsonl", [row]))[0]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ([*BOTH, BOTH[0], None, " "], BOTH),
        ("1,204; or so", ("1,204; or so",)),
        ("[citation needed]", ("[citation needed]",)),
        ("[1,000]", ("[1,000]",)),
        (1874, ("1874",)),
        ([1874.0, 2.5], ("1874", "2.5")),
        (json.dumps(BOTH), BOTH),
        ({"text": BOTH, "answer_start": [0, 9]}, BOTH),
        ([{"text": text, "answer_start": 0} for text in BOTH], BOTH),
        ({"value": BOTH[0], "aliases": BOTH}, BOTH),
        (str({"text": np.array(BOTH, object), "answer_start": np.array([0, 9], "int32")}), BOTH),
        ({"text": [], "answer_start": []}, ()),
    ],
)
def test_answers_in_every_shape(cell, expected, tmp_path):
    assert one(tmp_path, answers=cell).answers == expected


@given(st.lists(st.text("ab '\",[]\\\né1 ", min_size=1), min_size=1, max_size=30))
def test_a_list_survives_json_python_and_numpy(texts):
    for cell in (json.dumps(texts), str(texts), str(np.array(texts, object))):
        assert parse_cell(cell, "answers", "here") == texts


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (["One.", "Two."], "One.\n\nTwo."),
        ([{"title": "T", "text": "One."}, {"page_content": "Two."}], "One.\n\nTwo."),
        ("[1] One. [PAR] {two}", "[1] One. [PAR] {two}"),
        ('{"stock": 4, "town": "Oster"}', '{"stock": 4, "town": "Oster"}'),
        ("[...]", "[...]"),
        ({"title": ["T"], "sentences": [["One.", "Two."]]}, "One.\n\nTwo."),
        *(
            (text, text)
            for text in ('{"born": 1970, "text": "hi"}', '[{"born": 1970}]', '{"a": 1} is all.')
        ),
    ],
)
def test_contexts_in_every_shape(cell, expected, tmp_path):
    assert one(tmp_path, context=cell).context == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [('["Mara", "Tob', "line 1: 'answers' begins like a list"), ({"a": 1}, "with the keys a")],
)
def test_a_cell_that_cannot_be_read_is_named(cell, message, tmp_path):
    with pytest.raises(InputError, match=message):
        one(tmp_path, answers=cell)


def test_a_systems_own_answer_is_not_taken_for_the_right_one(tmp_path):
    row = {"question": "Who?", "contexts": ["Text."], "answer": "said"}
    path = write_rows(tmp_path / "log.jsonl", [{**row, "expected_answer": "right"}])
    assert questions(path)[0].answers == ("right",)
    write_rows(path, [{**row, "reference": "right"}])
    with pytest.raises(InputError, match="--column answers=NAME"):
        questions(path)
    assert questions(path, columns={"answers": "reference"})[0].answers == ("right",)


def test_a_table_gives_the_same_in_every_format(tmp_path):
    table = pd.DataFrame({"id": [7], "Query": ["Who?"], "docs": [["A.", "B."]], "answer": [BOTH]})
    table["answer"] = table["answer"].map(list)
    table.to_csv(tmp_path / "t.csv")
    table.to_parquet(tmp_path / "t.parquet")
    pd.read_parquet(tmp_path / "t.parquet").to_csv(tmp_path / "again.csv", sep=";")
    for name in ("t.csv", "t.parquet", "again.csv"):
        (found,) = questions(tmp_path / name, columns={"context": "docs"})
        assert (found.id, found.context, found.answers) == ("7", "A.\n\nB.", BOTH)


def test_squads_layout(tmp_path):
    qas = [{"id": name, "question": "Who?", "answers": [{"text": name}]} for name in "aba"]
    paragraphs = [{"context": "One.", "qas": qas[:2]}, {"context": "Two.", "qas": qas[2:]}]
    path = tmp_path / "dev.json"
    path.write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}))
    with pytest.raises(InputError, match="paragraph 2, question 1 has the same id, 'a'"):
        questions(path)
    found = [(q.id, q.context, *q.answers) for q in questions(path, columns={"id": ""})]
    assert found == [("0", "One.", "a"), ("1", "One.", "b"), ("2", "Two.", "a")]


def test_mrqas_own_files(tmp_path):
    qas = [{"id": "same", "qid": name, "question": "Who?", "answers": BOTH} for name in "ab"]
    lines = [{"header": {"dataset": "SearchQA"}}, {"id": "", "context": MARKED, "qas": qas}]
    path = tmp_path / "SearchQA.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    assert [(q.id, q.context, q.answers) for q in questions(path)] == [
        (name, "Oster  A town.\nA ferry.", BOTH) for name in "ab"
    ]


@pytest.mark.parametrize("name", ["mrqa:triviaqa", "TriviaQA-web"])
def test_an_mrqa_subset_is_tested_on_validation_with_demonstrations_from_train(name, monkeypatch):
    def stream(repository, source):
        assert repository == "mrqa-workshop/mrqa"
        for subset in ("SQuAD", "TriviaQA-web"):
            for n in range(3):
                key = f"{source.split} {subset} {n}"
                yield dict(subset=subset, context=MARKED, qid=key, question=key, answers=["x"])  # noqa: C408

    monkeypatch.setattr(hub, "_stream", stream)
    selection = Selection(ConflictsSettings(model="x", data=name, shots=3))
    tested = list(selection.tests())
    assert [q.id for q in tested] == [f"validation TriviaQA-web {n}" for n in range(3)]
    assert sorted(q.id for q in selection.demos()) == [f"train TriviaQA-web {n}" for n in range(3)]
    assert tested[0].context == "Oster  A town.\nA ferry."


@pytest.mark.parametrize(
    ("name", "count", "contexts"),
    [("xquad.en.json", 1190, 240), ("nq-open-oracle.first300.jsonl", 300, 250)],
)
def test_published_files(real_data, name, count, contexts):
    if not (path := real_data / "conflicts" / name).exists():
        pytest.skip(f"needs conflicts/{name}")
    found = questions(path)
    assert len(found) == count
    assert len({question.context for question in found}) >= contexts
    assert all(question.question and question.context and question.answers for question in found)
