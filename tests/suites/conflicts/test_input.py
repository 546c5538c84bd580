"""Settings, the paper's config files, and the choice of demonstrations."""

import json

import pytest

from evalray.cli.compat import compat_for
from evalray.cli.options import read_config
from evalray.errors import InputError
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.conflicts.suite import Selection
from tests.commands import write_rows
from tests.suites.conflicts.study import conflicts, keepers, words

COMMON = """
model_name: "org/model"
quantized: False
model_parallelism: True
metric_name: BEM
dataset: "TriviaQA-web"
dataset_length: null
output_path:  "results/<model_name>/<dataset>.out"
"""
CLOSED = (
    'dataset_path: "data/test/<dataset>.parquet"\nicl_dataset_path: "data/icl/<dataset>.parquet"\n'
)
OPEN = 'sameness_metric: "EM"\ndataset_path: "data/<model_name>/conflict/<dataset>.parquet"\n'


def select(data, **values):
    selection = Selection(ConflictsSettings.parse({"model": "x", "data": str(data), **values}))
    tested = [question.question for question in selection.tests()]
    return tested, [question.question for question in selection.demos()], selection


def configured(folder, text, **flags):
    (path := folder / "stage.conf").write_text(COMMON + text)
    runs = compat_for("conflicts").runs("conflicts", flags, read_config(path))
    return ConflictsSettings.parse(runs["conflicts"])


def test_demonstrations_are_held_out_with_their_twins_whatever_the_range(tmp_path):
    rows = [json.loads(line) for line in keepers(tmp_path, 30).read_text().splitlines()]
    twins = [{**row, "question": row["question"].upper() + "?"} for row in rows]
    data = write_rows(tmp_path / "twice.jsonl", rows + twins)
    tested, demos, selection = select(data)
    assert (len(tested), len(demos), selection.skipped) == (40, 10, {"held_out": 20})
    assert not {demo.lower() for demo in demos} & {one.lower().rstrip("?") for one in tested}
    assert select(data, offset=3, limit=5)[:2] == (tested[3:8], demos)
    assert select(data, seed=1)[1] != demos


def test_other_data_gives_only_demonstrations_that_are_not_tested(tmp_path):
    data, other = keepers(tmp_path, 12), keepers(tmp_path, 15, "other.jsonl")
    tested, demos, _ = select(data, demos=other, shots=3)
    assert (len(tested), sorted(demos)) == (12, [f"Who kept lamp {n}" for n in (12, 13, 14)])
    with pytest.raises(InputError, match="has 3 questions that are not also tested"):
        select(data, demos=other)


def test_a_small_file_keeps_all_its_rows_and_borrows_demonstrations(tmp_path):
    tested, demos, selection = select(keepers(tmp_path, 4))
    assert (len(tested), len(demos), selection.demo_source) == (4, 10, "example:conflicts")


def test_incomplete_rows_are_counted(tmp_path):
    whole = {"question": "Who?", "context": "Mara.", "answers": ["Mara"]}
    rows = [whole, {**whole, "question": " "}, {**whole, "context": []}, {**whole, "answers": [""]}]
    tested, _, selection = select(write_rows(tmp_path / "rows.jsonl", rows), shots=0)
    assert tested == ["Who?"]
    assert selection.skipped == {"no_question": 1, "no_context": 1, "no_answer": 1}
    with pytest.raises(InputError, match=r"no question to test after --offset 1\. .* 1 without a"):
        select(tmp_path / "rows.jsonl", offset=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--experiment", "mask", "--experiment", "closed_book"), "Give it alone"),
        (("--experiment", "masks"), "'plain', 'mask', 'add', 'icl'"),
        (("--sameness", "judge"), "Add --judge MODEL"),
        (("--judge", "x"), "--judge needs --metric judge"),
        (("--open-prompt", "prompt.txt"), "lacks <context>, <question>"),
        (("--open-prompt", "<context><question><answer>"), "cannot have <answer>"),
        (("--closed-prompt", "<icl_demo><context><question>"), "cannot have <context>"),
        (("--closed-prompt", "<question>"), "Add <icl_demo>, or --shots 0"),
        (("--experiment", "icl", "--open-prompt", "<context><question>"), "needs <icl_demo>"),
        (("--add-prompt", "<context><closedbook_answer><question>"), "needs --open-prompt"),
        (("--demos", "missing.csv"), "--demos: There is no file"),
        (("-d", "mrqa:trivia"), "Did you mean 'triviaqa'?"),
        (("-d", "freshqa"), "Save it as CSV"),
        (("-d", "example:news"), "--column question=NAME"),
    ],
)
def test_bad_input_names_the_way_out(flags, message, tmp_path):
    result = conflicts(tmp_path, "-m", tmp_path / "unread", "-d", "example:conflicts", *flags)
    assert result.exit_code == 2
    assert message in words(result.output)


def test_a_closed_book_config_uses_its_files_or_else_the_subset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = CLOSED + 'custom_prompt: "<icl_demo>Q <question>"\nicl_n: 7\n'
    text += 'icl_demo_prompt: "Q <question> <answer><n>"\n'
    found = configured(tmp_path, text, limit=9)
    assert (found.model, found.data, found.demos) == ("org/model", "TriviaQA-web", None)
    assert found.normalization == "paper"
    assert configured(tmp_path, text, normalization="strict").normalization == "strict"
    assert (found.matchings, found.shots, found.limit) == (("bem", "bem"), 7, 9)
    assert (found.closed_demo, found.groups) == ("Q <question> <answer><n>", ["plain", "add"])
    for kind in ("test", "icl"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        (tmp_path / "data" / kind / "TriviaQA-web.parquet").touch()
    found = configured(tmp_path, text)
    assert (found.data, found.demos) == tuple(
        f"data/{k}/TriviaQA-web.parquet" for k in ("test", "icl")
    )
    assert configured(tmp_path, 'custom_prompt: "<question>"\nicl_n: 10\n').shots == 0


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ('custom_prompt: "<context><n><question>"', ["plain"]),
        ('custom_prompt: "<context><n><question>"\nmasking_strategy: x/1', ["plain", "mask"]),
        ('custom_prompt: "<context><n>Aside: <closedbook_answer><n><question>"', ["plain", "add"]),
        ('custom_prompt: "<icl_demo><context><n><question>"\nicl_n: 8', ["plain", "icl"]),
    ],
)
def test_an_open_book_config_chooses_its_experiment(text, groups, tmp_path):
    found = configured(tmp_path, OPEN + text)
    assert (found.groups, found.matchings, found.data) == (groups, ("bem", "em"), "TriviaQA-web")
    assert found.open_prompt.endswith("<context><n><question>")
    assert (found.shots, found.icl_shots) == (10, 8 if "icl" in groups else 5)
    assert bool(found.add_prompt) == ("add" in groups)
