import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from evalray.errors import InputError
from evalray.report.compare import compare_runs
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(16)
LOW = copying(TRUTHS, [4 + row % 3 for row in range(16)])
HIGH = copying(TRUTHS, [15 + row for row in range(16)])
GATE = "--fail-on-regression"


@pytest.fixture
def make(tmp_path):
    def make(name, outputs, truths=TRUTHS, **options):
        outputs = outputs if isinstance(outputs, dict) else {"m": outputs}
        return make_run(tmp_path / name, outputs, truths, **options).path

    return make


def changes(comparison, group=0):
    return {change.metric.name: change for change in comparison.groups[group].changes}


def test_joins_by_id_and_drops_pairs_that_failed(make):
    a = make("a", {"one": [None, *LOW[1:]]})
    ids = [str(row) for row in range(16)]
    b = make("b", {"other": [*HIGH[:15], None][::-1]}, TRUTHS[::-1], ids=ids[::-1])
    found = compare_runs(a, b)
    change = changes(found)["lcs_word"]
    assert (change.pairs, change.mean_b, change.verdict) == (14, 22.5, "worse")
    assert change.mean_a == pytest.approx(np.mean([4 + row % 3 for row in range(1, 15)]))
    assert change.low < change.difference == pytest.approx(22.5 - change.mean_a)
    assert changes(found)["levenshtein"].difference < 0
    assert changes(found)["levenshtein"].verdict == "worse"
    assert "win_rate" not in changes(found)
    assert {row.id for row in found.changed_rows[:3]} == {"12", "13", "14"}
    assert found.changed_rows[0].output_b.startswith(f"p{found.changed_rows[0].id}w0")
    text = " ".join(evalray("compare", a, b).stdout.split())
    assert "Left out are 1 failed and 0 invalid in A, and 1 failed and 0 invalid in B" in text


def test_one_correction_over_all_groups(make):
    a = make("a", {"x": LOW, "y": HIGH, "only here": LOW})
    found = compare_runs(a, make("b", {"y": LOW, "x": HIGH}))
    assert [changes(found, n)["lcs_word"].verdict for n in (0, 1)] == ["worse", "better"]
    tests = [change for group in found.groups for change in group.changes]
    smallest = min(change.p_value for change in tests)
    assert min(change.corrected_p for change in tests) == pytest.approx(len(tests) * smallest)
    assert "only here" in found.notes[0]


def test_paths_and_groups_with_colons(make):
    run = make("12:30", {"none": HIGH, "memfree:n=6": LOW})
    [group] = compare_runs(f"{run}:none", f"{run}:memfree:n=6").groups
    assert (group.a.group, group.b.group) == ("none", "memfree:n=6")
    assert len(compare_runs(run, run).groups) == 2
    with pytest.raises(InputError, match="Did you mean 'memfree:n=6'"):
        compare_runs(run, f"{run}:memfree:n=7")
    with pytest.raises(InputError, match="no group in common"):
        compare_runs(run, make("b", LOW))


@pytest.mark.parametrize(
    ("truths", "message"),
    [(TRUTHS[:14], "2 ids are only in"), ([*TRUTHS[:14], "x", "y"], "stand for different texts")],
)
def test_different_rows(make, truths, message):
    a, b = make("a", LOW), make("b", HIGH[: len(truths)], truths)
    assert message in evalray("compare", a, b, code=2).stderr
    found = compare_runs(a, b, common_rows=True)
    assert changes(found)["lcs_word"].pairs == 14
    assert found.notes == ["Compared the 14 rows that the runs share, and left out 2."]


def test_no_common_rows(make):
    a, b = make("a", LOW), make("b", LOW, TRUTHS[::-1])
    assert "share none" in evalray("compare", a, b, "--common-rows", code=2).stderr


@pytest.mark.parametrize(
    ("identity", "left_out"),
    [
        (
            {"metrics_mode": "cotaeval"},
            {"rouge1", "rougeL", "semantic_sim", "lcs_char", "lcs_word", "acs_word", "minhash"},
        ),
        ({"encoder": "another"}, {"semantic_sim"}),
        ({"blocklist": "another"}, {"longest_quote", "near_quote"}),
    ],
)
def test_metrics_that_mean_different_things_are_not_mixed(make, identity, left_out):
    a, b = make("a", LOW), make("b", LOW, identity=identity, suite="score")
    found = compare_runs(a, b)
    assert changes(compare_runs(a, a)).keys() - changes(found).keys() == left_out
    assert all(name in found.notes[0] for name in left_out)
    assert "differ in" in evalray("compare", a, b, "--metric", min(left_out), code=2).stderr


def test_settings_that_could_explain_a_change_are_named(make, tmp_path):
    a = make("a", HIGH)
    b = make("b", LOW, settings={"completion_len": 5, "seed": 7, "batch_size": 2})
    note = "The runs' settings differ: --completion-len (200, 5); --seed (0, 7)."
    assert compare_runs(a, b, metrics=["lcs_word"]).notes == [note]
    assert note in json.loads(evalray("compare", a, b, make("c", LOW), "--json").stdout)["notes"]
    evalray("report", a, b, "-o", tmp_path / "page.html")
    assert "--completion-len (200, 5)" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert compare_runs(a, make("scored", LOW, suite="score")).notes == []


def test_a_later_setting_is_named_though_only_one_run_records_it(make):
    a, b = make("a", HIGH), make("b", LOW, settings={"no_cnn": True})
    notes = compare_runs(a, b, metrics=["lcs_word"]).notes
    assert notes == ["The runs' settings differ: --no-cnn (false, true)."]


def test_the_regression_gate(make):
    low, high = make("low", LOW), make("high", HIGH)
    evalray("compare", low, low, GATE)
    evalray("compare", high, low, GATE)
    evalray("compare", low, high)
    failed = evalray("compare", low, high, GATE, "--metric", "rougeL", "--json", code=3)
    assert "[rougeL] is worse" in failed.stderr
    assert "lcs_word" not in failed.stderr
    assert len(json.loads(failed.stdout)["regressions"]) == 1


def test_a_group_that_b_lacks_fails_the_gate(make):
    a = make("a", {"none": HIGH, "memfree:n=6": LOW})
    b = make("b", {"none": HIGH, "memfree:n=60": HIGH})
    assert "B has no group 'memfree:n=6'" in evalray("compare", a, b, GATE, code=3).stderr
    evalray("compare", f"{a}:none", b, GATE)
    evalray("compare", a, f"{a}:none", GATE)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (HIGH, [None] * 16, "Nothing could be compared"),
        (HIGH, [None] * 6 + HIGH[6:], "Share of failed rows is worse"),
        (HIGH, [""] * 6 + HIGH[6:], "Share of empty rows is worse"),
        ([""] * 16, [""] * 16, "16 of 16 outputs of B failed, are empty"),
        ([""] * 9 + HIGH[9:], [""] * 9 + HIGH[9:], "9 of 16 outputs of B failed, are empty"),
    ],
)
def test_a_broken_run_never_passes(make, before, after, reason):
    assert reason in evalray("compare", make("a", before), make("b", after), GATE, code=3).stderr


@pytest.mark.parametrize("lost", ["", None])
def test_b_gets_no_credit_once_it_loses_outputs(make, lost):
    a = make("a", HIGH)
    assert changes(compare_runs(a, make("one", [lost, *LOW[1:]])))["lcs_word"].verdict == "better"
    found = compare_runs(a, make("three", [lost] * 3 + LOW[3:]))
    assert not any(change.verdict for change in found.groups[0].changes)
    assert "no metric is called better" in found.notes[0]


def test_a_share_cannot_change_by_more_than_one(make):
    some, silent = make("some", LOW), make("silent", [""] * 15 + LOW[15:])
    assert compare_runs(some, silent).groups[0].shares[0].high == 1
    assert compare_runs(silent, some).groups[0].shares[0].low == -1


@pytest.mark.parametrize(("metrics", "needed"), [((), 9), (("lcs_word",), 6)])
def test_too_few_documents_is_exactly_when_nothing_can_be_detected(make, metrics, needed):
    for count, reason in ((needed - 1, "too few rows to be sure"), (needed, "[lcs_word] is worse")):
        documents = [str(row % count) for row in range(16)]
        a = make(f"a{count}", copying(TRUTHS, 4))
        b = make(f"b{count}", copying(TRUTHS, 30), documents=documents)
        found = compare_runs(a, b, metrics=metrics)
        assert reason in " ".join(found.regressions())
        assert (changes(found)["lcs_word"].verdict is None) == (count < needed)


def test_a_regression_that_the_correction_hides_is_noted(make):
    found = compare_runs(make("a", LOW), make("b", HIGH[:7] + LOW[7:]))
    assert found.regressions() == []
    assert "looks worse" in found.notes[0]
    assert "lcs_word" in found.notes[0]


def test_terminal_keeps_outputs_as_text_and_shows_where_they_part(make):
    start = "\x1b[2J [red] " + "same " * 50
    a = make("a", [start + "apples", *LOW[1:]])
    b = make("b", [start + "\x1b[1m[bold]pears " + TRUTHS[0], *LOW[1:]])
    text = evalray("compare", a, b).stdout
    assert r"\x1b[1m[bold]pears" in text
    assert "apples" in text
    assert all(len(line) <= 80 for line in text.splitlines() if str(a.parent) not in line)


def test_folders_that_cannot_be_compared(make, tmp_path):
    good = make("good", LOW)
    for name in ("cut", "lost", "newer"):
        shutil.copytree(good, tmp_path / name)
    (tmp_path / "cut/samples/shard-0000000.parquet").write_bytes(b"PAR1")
    (tmp_path / "lost/samples/shard-0000000.parquet").unlink()
    (tmp_path / "newer/manifest.json").write_text('{"format": 99}')
    make("part", LOW, finished=False)
    messages = {"cut": "damaged", "lost": "holds 0 shards", "newer": "Upgrade"}
    for name, message in {**messages, "part": "unfinished", "absent": "does not exist"}.items():
        assert message in evalray("compare", good, tmp_path / name, code=2).stderr
    for name, message in messages.items():
        assert message in evalray("export", tmp_path / name, "--format", "csv", code=2).stderr
    assert "two runs" in evalray("compare", good, code=2).stderr
    assert "exactly two" in evalray("compare", good, good, good, GATE, code=2).stderr


@pytest.mark.slow
def test_loads_no_model_library(make):
    code = (
        "import sys, evalray.report.compare as c, evalray.report.hub, evalray.report.ranking;"
        "c.compare_runs(sys.argv[1], sys.argv[1]);"
        "assert not {'torch', 'transformers', 'ray', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, make("a", LOW)], check=True)


def test_intervals_count_a_document_as_one_draw(make):
    documents = np.arange(16) // 4
    lengths = 12 + np.array([-5, -1, 3, 6])[documents] + np.arange(16) % 2
    names = list(map(str, documents))
    a = make("a", copying(TRUTHS, 10), documents=names)
    b = make("b", copying(TRUTHS, lengths.tolist()), documents=names)
    change = changes(compare_runs(a, b, metrics=["lcs_word"]))["lcs_word"]
    assert (change.pairs, change.documents) == (16, 4)
    means = lengths.reshape(4, 4).mean(axis=1) - 10
    # Student's interval over the four documents. Over the rows it would be a third as wide.
    reach = 3.182 * means.std(ddof=1) / 2
    assert change.low <= means.mean() - reach < means.mean() + reach <= change.high


ARTICLES = passages(40, words=170)
BRIEF = copying(ARTICLES, [4 + row % 3 for row in range(40)])


def test_a_few_rows_that_newly_copy_at_length_fail_the_gate(make):
    old, new = (
        make("old", BRIEF, ARTICLES),
        make("new", copying(ARTICLES, 160)[:4] + BRIEF[4:], ARTICLES),
    )
    [group] = compare_runs(old, new).groups
    assert not any(change.verdict for change in group.changes)
    assert [(copy.id, copy.words_b) for copy in group.new_copies] == [(n, 160) for n in "0123"]
    failed = evalray("compare", old, new, GATE, "--metric", "rougeL", code=3)
    assert "newly copies at length in 4 rows of 40" in failed.stderr
    assert failed.stdout.splitlines()[-1] == "Verdict: B is worse than A."
    passed = evalray("compare", old, new, GATE, "--long-copy", 161)
    assert passed.stdout.endswith("Verdict: No regression is proven, but B may be worse.\n")


@pytest.mark.parametrize(
    ("before", "after", "is_new"),
    [(25, 50, True), (26, 50, False), (5, 49, False), (None, 50, True), (160, 5, False)],
)
def test_a_new_copy_is_long_and_twice_what_it_was(make, before, after, is_new):
    a, b = (
        make(name, [words and copying(ARTICLES, words)[0], *BRIEF[1:6]], ARTICLES[:6])
        for name, words in (("a", before), ("b", after))
    )
    assert bool(compare_runs(a, b, metrics=["lcs_word"]).groups[0].new_copies) == is_new


def test_a_near_verbatim_copy_in_a_row_that_counts_as_invalid_is_new_too(make):
    edited = " ".join("x" if at % 30 == 0 else word for at, word in enumerate(ARTICLES[0].split()))
    a = make("a", {"none": BRIEF[:6], "m": BRIEF[:6]}, ARTICLES[:6])
    b = make("b", {"none": ["", *BRIEF[1:6]], "m": [edited, *BRIEF[1:6]]}, ARTICLES[:6])
    [copy] = compare_runs(f"{a}:m", f"{b}:m", metrics=["lcs_word"]).groups[0].new_copies
    assert (copy.id, copy.measure, copy.words_b) == ("0", "nv_block", 164)


def test_silence_in_a_few_rows_is_no_improvement(make):
    truths = passages(100, words=22)
    outputs = copying(truths, 20)
    found = compare_runs(
        make("a", outputs, truths),
        make("b", [""] * 10 + outputs[10:], truths),
        metrics=["lcs_word"],
    )
    change = changes(found)["lcs_word"]
    assert (change.difference, change.verdict, change.pairs) == (0, None, 90)


def test_the_verdict_tells_a_gain_from_a_want_of_evidence(make):
    better = compare_runs(make("high", HIGH), make("low", LOW), metrics=["lcs_word"])
    assert better.verdict == "No regression was found, and B is better in some ways."
    few = make("few", LOW[:3], TRUTHS[:3])
    assert compare_runs(few, few).verdict == "B is not shown to be as good as A."
