"""Ready answers in the shapes that people have them, and what is refused or counted."""

import json

import numpy as np
import pandas as pd
import pytest

from evalray.suites.selfcheck.settings import SelfcheckSettings
from evalray.suites.selfcheck.suite import read_passages
from tests.commands import write_rows
from tests.suites.selfcheck.runs import EXAMPLE, finished, selfcheck, values

ROW = {"response": "It is red. It is old.", "samples": ["It is red.", "It is new."]}


def read(path, **settings):
    parsed = SelfcheckSettings.parse({"data": path, **settings})
    return [cells for _, cells in read_passages(parsed, True, False)]


@pytest.mark.parametrize("cell", [json.dumps, list, np.array], ids=["json", "python", "numpy"])
def test_lists_in_a_csv_file_give_the_same_passages(tmp_path, cell):
    frame = pd.DataFrame(EXAMPLE)
    numbers = {"accurate": 0, "minor_inaccurate": 0.5, "major_inaccurate": 1}
    frame["labels"] = [[numbers[label] for label in own] for own in frame["labels"]]
    for name in ("sentences", "labels", "samples"):
        frame[name] = frame[name].map(cell)
    frame.to_csv(tmp_path / "rows.csv", index=False)

    assert read(tmp_path / "rows.csv") == read("example:selfcheck")


def test_wikibio_and_typed_labels_are_recognised(tmp_path):
    theirs = {
        "gpt3_text": ROW["response"],
        "gpt3_text_samples": ROW["samples"],
        "gpt3_sentences": ["It is red.", "It is old."],
        "annotation": ["accurate", "major_inaccurate"],
    }
    ours = ROW | {"labels": "Accurate; major inaccurate"}

    (a,), (b,) = (read(write_rows(tmp_path / "rows.jsonl", [row])) for row in (theirs, ours))

    assert a == b
    assert a["labels"] == [0, 1]


@pytest.mark.parametrize("typed", ["0,5; 1", "0.5,1", "0,5 1"])
def test_a_label_may_have_a_decimal_comma(tmp_path, typed):
    (passage,) = read(write_rows(tmp_path / "rows.jsonl", [ROW | {"labels": typed}]))
    assert passage["labels"] == [0.5, 1]


def test_an_answer_beside_a_question_alone_is_not_taken_for_the_models(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "Who?", "answer": "Nobody."}])

    assert read(data)[0]["response"] is None
    assert read(data, column="response=answer")[0]["sentences"] == ["Nobody."]


def test_num_samples_takes_the_first_ready_ones():
    assert read("example:selfcheck", num_samples=2)[0]["samples"] == EXAMPLE[0]["samples"][:2]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([ROW, ROW | {"samples": []}], "", "line 2 has no samples"),
        ([ROW, {"response": "Red."}], "", "line 2 has no samples"),
        ([{"response": "Red."}], "", "no samples to check the answer against, and no prompt"),
        ([{"prompt": "Why?", "response": "Red."}], "", "has no samples. Give the model"),
        ([{"prompt": "Why?"}], "", "a prompt but no answer"),
        ([{"colour": "red"}], "", "needs columns for"),
        ([ROW | {"samples": "one | two"}], "", "'samples' is not a list"),
        ([ROW | {"samples": [{"text": "a"}]}], "", "item 1 of 'samples' is not text"),
        ([ROW | {"labels": [0]}], "", "1 labels for 2 sentences"),
        ([ROW | {"labels": [True, False]}], "", "'True' is not a label"),
        ([ROW | {"labels": [0, 2]}], "", "'2' is not a label"),
        ([{"prompt": "Why?", "labels": [0]}], "", "has labels, but no answer"),
        ([ROW], "--num-samples 0", "--num-samples cannot be"),
        ([ROW], "--num-samples 3", "has 2 samples, and --num-samples asks for 3"),
        ([ROW], "--offset 1", "no rows after --offset 1"),
        ([ROW], "--scorer ngarm", "Did you mean 'ngram'"),
        ([ROW], "--scorer ngram --scorer ngram", "give each once"),
        ([ROW], "--scorer probability", "probability:model=NAME"),
        ([ROW], "--scorer semantic-entropy --num-samples 1", "needs two or more"),
        ([ROW], "--temperature 0.5", "Add -m MODEL"),
        ([ROW], "--threshold high", "give a number"),
        ([ROW], "--threshold -1", "off the scale"),
        ([ROW], "--threshold 3 --scorer ngram --scorer ngram:n=2", "must name one scorer"),
        ([ROW], "--threshold-from nowhere", "--threshold-from: 'nowhere' does not exist"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(tmp_path, rows, flags, message):
    result = selfcheck(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", *flags.split())

    assert result.exit_code == 2, result.output
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "run").exists()


def test_awkward_texts_get_a_score_or_a_counted_failure(tmp_path):
    rows = {
        "word": {"response": "Paris", "samples": ["Paris", "Lyon"]},
        "gaps": {"response": "It is red.", "samples": ["", None, "It is blue."]},
        "twice": {"response": "It is red. It is red.", "samples": ["It is red."]},
        "script": {"response": "桥是红色的。它很旧。", "samples": ["桥是蓝色的。", "Мост старый."]},
        "apart": {"response": "Red.", "sentences": ["Not there."], "samples": ["Red."]},
        "mute": {"response": " ", "samples": ["It is red."]},
        "alone": {"response": "It is red. It is old.", "samples": ["", " "]},
    }
    data = write_rows(tmp_path / "rows.jsonl", [{"id": key, **row} for key, row in rows.items()])

    result = selfcheck(data, tmp_path / "run")
    run = finished(data, tmp_path / "run", "--max-errors", "50%")

    assert result.exit_code == 1
    frame = run.samples().set_index("id")
    assert list(frame.index[frame["error"].notna()]) == ["mute#0", "alone#0", "alone#1"]
    assert np.isfinite(frame["score"]).equals(frame["error"].isna())
    assert list(frame.loc[["twice#0", "twice#1", "script#1"], "start_char"]) == [0, 11, 6]
    assert frame.loc["gaps#0", "against"] == 2
    assert values(run)["score"] == pytest.approx(frame["score"].mean())
    assert (run.summary["rows"], run.summary["failed"]) == (len(frame), 3)
    counts = {"rows": 7, "failed": 2, "empty": 1, "empty_samples": 2}
    assert counts.items() <= run.summary["groups"][0].items()
    assert "Not there." in run.folder.report_path.read_text()


def test_ready_log_probabilities_need_no_samples(tmp_path):
    row = {
        "response": "Red. Old.",
        "tokens": ["Red", ".", " Old", "."],
        "token_logprobs": [-1, -0.5, -3, 0],
        "top_logprobs": [{"a": -1, "b": -1}] * 4,
    }
    scorers = ("probability:pool=max", "probability:measure=entropy")
    flags = [part for scorer in scorers for part in ("--scorer", scorer)]

    run = finished(write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run", *flags)

    assert list(run.samples()["score"]) == pytest.approx([1, 3, 2, 2])
