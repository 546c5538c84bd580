"""Reading labelled texts, and matching their labels with a model's classes."""

import lzma

import pytest

from evalray.errors import InputError
from evalray.suites.robustness.labels import map_labels
from evalray.suites.robustness.reading import read_examples
from evalray.suites.robustness.settings import RobustnessSettings


def read(data, **options):
    facts = {}
    rows = read_examples(RobustnessSettings.parse({"model": "m", "data": data, **options}), facts)
    return [(row["text"], row["other_text"], row["data_label"]) for row in rows], facts


def saved(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "content",
    [
        'sentence\tlabel\nfine, "really"\t1\nawful\t0\n',
        'comment_text,toxic\n"fine, ""really""",1.0\nawful,0.0\n',
        '"fine, ""really""",1\nawful,0\n',
        '\ufeff"fine, ""really""";1\r\n\r\nawful;0',
        'sep=;\n"fine, ""really""";1\nawful;0\n',
        'fine, "really"\t1\nawful\t0\n'.encode("utf-16"),
        '"fine, ""really""",1,\nawful,0,\n',
        '1,"fine, ""really"""\n0,awful\n',
    ],
)
def test_a_file_reads_the_same_with_and_without_a_header(tmp_path, content):
    assert read(saved(tmp_path, content))[0] == [
        ('fine, "really"', None, "1"),
        ("awful", None, "0"),
    ]


@pytest.mark.parametrize("header", ["", "Class Index,Title,Description\n"])
def test_ag_news_joins_title_and_description_and_counts_from_one(tmp_path, header):
    rows, facts = read(
        saved(tmp_path, header + '"3","Oil up","Prices\nrose."\n"1","Vote","Today."\n')
    )
    assert rows == [("Oil up Prices\nrose.", None, "3"), ("Vote Today.", None, "1")]
    classes = ["World", "Sports", "Business", "Tech"]
    assert map_labels({"1", "3"}, classes, {}, facts["first_class"]) == {
        "1": "World",
        "3": "Business",
    }


def test_named_labels_without_a_header_keep_the_first_row(tmp_path):
    assert len(read(saved(tmp_path, "a,good\nb,bad\nc,good\nd,bad\n"))[0]) == 4


@pytest.mark.parametrize("body", ["a,1\nb,0\nc,1\nd,0\n", "a,good\nb,bad\n" * 4])
def test_an_unknown_header_is_not_taken_for_a_row(tmp_path, body):
    data = saved(tmp_path, "utterance,verdict\n" + body)
    with pytest.raises(InputError, match="--column text=NAME --column label=NAME"):
        read(data)
    assert read(data, column=["text=utterance", "label=verdict"])[0][0][0] == "a"


def test_a_broken_row_without_a_header_is_named_by_its_own_number(tmp_path):
    with pytest.raises(InputError, match="row 3 has 1 cell"):
        read(saved(tmp_path, "a,1\nb,0\nc\n"))
    with pytest.raises(InputError, match="row 2 has no label"):
        read(saved(tmp_path, "a,1\nb,\n"))
    with pytest.raises(InputError, match="without a header must open"):
        read(saved(tmp_path, "1,a,0\n2,b,1\n"))
    with pytest.raises(InputError, match="row 3 has no label"):
        read(saved(tmp_path, "text,label\na,1\nb,\n"))


@pytest.mark.parametrize(
    "header", ["premise,hypothesis", "sentence1,sentence2", "question,sentence"]
)
def test_pairs_and_their_sides(tmp_path, header):
    data = saved(tmp_path, f"{header},label\none,two,0\n")
    assert read(data)[0] == [("one", "two", "0")]
    assert read(data, side="second")[0] == [("two", "one", "0")]
    with pytest.raises(InputError, match="--side second needs pairs"):
        read("example:reviews", side="second")


def test_a_folder_of_splits_never_mixes_in_the_training_rows(tmp_path):
    saved(tmp_path, lzma.compress(b"seen,1\n"), "train.csv.xz")
    saved(tmp_path, "unseen,0\n", "test.csv")
    assert read(tmp_path)[0] == [("unseen", None, "0")]
    assert read(tmp_path, split="train")[0] == [("seen", None, "1")]
    with pytest.raises(InputError, match="one of: test, train"):
        read(tmp_path, split="dev")


def test_a_sample_is_seeded_keeps_the_order_and_may_exceed_the_data():
    every = read("example:reviews")[0]
    some = read("example:reviews", sample=9)[0]
    assert some == [row for row in every if row in some] != every[:9]
    assert len(some) == 9
    assert (
        some == read("example:reviews", sample=9)[0] != read("example:reviews", sample=9, seed=1)[0]
    )
    assert read("example:reviews", sample=1000)[0] == every


def test_robtests_own_files(real_data):
    rows, _ = read(real_data / "robustness" / "agnews")
    assert [sum(row[2] == label for row in rows) for label in "1234"] == [103, 123, 72, 102]
    assert len(read(real_data / "robustness" / "sst2" / "dev.tsv")[0]) == 872


@pytest.mark.parametrize(
    ("labels", "classes", "mapped", "expected"),
    [
        (["negative", "positive"], ["POSITIVE", "NEGATIVE"], {}, ["NEGATIVE", "POSITIVE"]),
        (["not toxic", "toxic"], ["toxic", "not_toxic"], {}, ["not_toxic", "toxic"]),
        (["0", "1"], ["b", "a"], {}, ["b", "a"]),
        (["false", "true"], ["ham", "spam"], {}, ["ham", "spam"]),
        (["1", "3"], ["1", "2", "3"], {}, ["1", "3"]),
        (["0", "1", "2"], ["1", "2", "3"], {}, ["1", "2", "3"]),
        (
            ["bad", "good"],
            ["LABEL_0", "LABEL_1"],
            {"bad": "0", "Good": "label_1"},
            ["LABEL_0", "LABEL_1"],
        ),
        (["a", "c"], ["a", "b"], {"c": "a"}, ["a", "a"]),
    ],
)
def test_labels_map_by_name_then_by_number(labels, classes, mapped, expected):
    assert map_labels(labels, classes, mapped) == dict(zip(labels, expected, strict=True))


@pytest.mark.parametrize(
    ("labels", "mapped", "message"),
    [
        (["good", "bad"], {}, "'bad', 'good' are not among"),
        (["1", "2"], {}, "labels '2' are not among"),
        (["-1"], {}, "split without labels"),
        (["0", "1"], {"0": "nagative"}, "Did you mean 'negative'"),
        (["0", "1"], {"negative": "0"}, "names none of the data's labels"),
    ],
)
def test_labels_that_fit_no_class_are_refused(labels, mapped, message):
    with pytest.raises(InputError, match=message):
        map_labels(labels, ["negative", "positive"], mapped)
