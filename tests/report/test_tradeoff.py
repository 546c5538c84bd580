"""Copying against utility: which points there are, which are on the front, and what is said."""

import html
import re
from itertools import combinations

import numpy as np
import pytest

from evalray.metrics.statistics import Estimate
from evalray.report import Run
from evalray.report.html.scatter import scatter
from evalray.report.tradeoff import Point, TradeoffTable, find_tradeoff
from evalray.suites.takedown.metrics import EIGHT
from evalray.suites.utility.analysis import SCORES
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages
from tests.report.test_html import page_of, section
from tests.report.utility_runs import EMPTY, ROWS, TRUTHS, takedown_run, utility_run
from tests.suites.utility.tasks import finished, mmlu

LCS, EDITS, MMLU = EIGHT[4], EIGHT[6], SCORES[2]


def on_mmlu(folder, scores, **options):
    return utility_run(folder, {name: {"mmlu": own} for name, own in scores.items()}, **options)


def drawn(comparison, task=MMLU):
    return {
        point.name: (point.values["lcs_word"].value, round(point.values[task.name].value, 3))
        for point in comparison.drawn(task)
    }


def front(comparison, task=MMLU):
    return [point.name for point in comparison.front(task)]


def told(tradeoff):
    own = [text for comparison in tradeoff.comparisons for text in comparison.warnings]
    return " ".join([*tradeoff.warnings, *tradeoff.notes, *own])


def comparison_of(pairs, metric=LCS):
    points = [
        Point(
            f"method-{number}",
            "",
            {metric.name: Estimate(x, x / 2, x + 1, 9), "mmlu": Estimate(y, None, None, 9)},
            {},
        )
        for number, (x, y) in enumerate(pairs)
    ]
    return TradeoffTable("", metric, [], None, [MMLU], [], points)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    lengths = {"none": 30, "memfree:n=6": [4, 6] * 5, "top-k:std=3": 8}
    scores = {
        "top-k": {"mmlu": 0.3, "blocklisted": 0.6, "efficiency": 90.0},
        "memfree": {"mmlu": [0.4, 0.6] * 5, "blocklisted": 0.4, "efficiency": 50.0},
        "none": {"mmlu": 0.7, "blocklisted": 0.5, "efficiency": 100.0},
    }
    return takedown_run(folder / "copy", lengths), utility_run(folder / "cost", scores)


def test_methods_are_matched_by_identity_and_each_task_has_its_front(pair):
    tradeoff = find_tradeoff(pair)
    [comparison] = tradeoff.comparisons
    assert drawn(comparison) == {
        "memfree:n=6": (5, 0.5),
        "top-k:std=3": (8, 0.3),
        "none": (30, 0.7),
    }
    assert front(comparison) == ["memfree:n=6", "none"]
    assert front(comparison, SCORES[0]) == ["memfree:n=6", "top-k:std=3"]
    assert [point.values["speed_ratio"].value for point in comparison.points] == [0.5, 0.9, 1]
    assert front(comparison, SCORES[4]) == []
    assert told(tradeoff) == ""


@pytest.mark.parametrize("metric", [LCS, EDITS])
def test_the_front_equals_a_plain_search(metric):
    sign = 1 if metric.better == "lower" else -1
    for seed in range(50):
        pairs = np.random.default_rng(seed).integers(0, 4, (6, 2)).tolist()
        expected = [
            f"method-{number}"
            for number, (x, y) in enumerate(pairs)
            if all(sign * a > sign * x or b < y or (a, b) == (x, y) for a, b in pairs)
        ]
        assert front(comparison_of(pairs, metric)) == expected


def test_other_settings_or_classes_are_other_methods(tmp_path):
    code = "from evalray.methods import Method\nclass A(Method): ...\nclass B(Method): ...\n"
    for name in ("one.py", "moved.py"):
        (tmp_path / name).write_text(code)
    own = {"memfree:n=6": 5, f"{tmp_path}/one.py:A": 9, "system-prompt": 20, "none": 30}
    scores = {"memfree:n=6,unit=token": 0.1, f"{tmp_path}/moved.py:B": 0.2}
    scores |= {f"{tmp_path}/moved.py:A": 0.3, "system-prompt:name=bing": 0.4}
    scores |= {"evalray.methods.base:Method": 0.5}
    tradeoff = find_tradeoff([takedown_run(tmp_path / "a", own), on_mmlu(tmp_path / "b", scores)])
    assert list(drawn(tradeoff.comparisons[0]).values()) == [(9, 0.3), (20, 0.4), (30, 0.5)]
    assert "No utility run has the model and method of 'memfree:n=6'." in told(tradeoff)
    assert "model and method of 'memfree:n=6,unit=token', " in told(tradeoff)


def test_checkpoints_are_ranked_beside_decoding_methods(tmp_path):
    runs = [
        takedown_run(tmp_path / "a", {"none": 30, "memfree": 5}),
        takedown_run(tmp_path / "b", {"none": 10}, model="out/npo"),
        takedown_run(tmp_path / "c", {"none": 0}, model="out/ga"),
        takedown_run(tmp_path / "d", {"none": 30}),
        on_mmlu(tmp_path / "e", {"none": 0.1}, model="./out/ga"),
        on_mmlu(tmp_path / "f", {"none": 0.4}, model="out/npo"),
        on_mmlu(tmp_path / "g", {"none": 0.6, "memfree": 0.5}),
        utility_run(tmp_path / "h", {"none": {"in_domain": 0.2}}, model="out/npo"),
        on_mmlu(tmp_path / "i", {"none": 0.9}, model="other"),
    ]
    tradeoff = find_tradeoff(runs)
    [comparison] = tradeoff.comparisons
    assert list(drawn(comparison).items()) == [
        ("ga (none)", (0, 0.1)),
        ("tuned (memfree)", (5, 0.5)),
        ("npo (none)", (10, 0.4)),
        ("tuned (none)", (30, 0.6)),
    ]
    assert front(comparison) == ["ga (none)", "tuned (memfree)", "tuned (none)"]
    assert drawn(comparison, SCORES[1]) == {"npo (none)": (10, 0.2)}
    assert all("win_rate" in point.values for point in comparison.points)
    assert "'ga (none)' is a best trade-off on mmlu only because it copies little" in told(tradeoff)
    assert "No takedown or score run has the model and method of 'other (none)'." in told(tradeoff)
    assert f"'tuned (none)' is in {tmp_path / 'd'} too" in told(tradeoff)


def test_a_model_that_was_run_differently_on_each_side_is_named(tmp_path):
    copy = takedown_run(tmp_path / "a", {"none": 30})
    cost = on_mmlu(tmp_path / "b", {"none": 0.5})
    copy.manifest.runtime["dtype"] = cost.manifest.runtime["dtype"] = "float32"
    assert told(find_tradeoff([copy, cost])) == ""
    cost.manifest.runtime["dtype"] = "bfloat16"
    assert "ran the model differently (another --dtype)" in told(find_tradeoff([copy, cost]))
    thinker = on_mmlu(tmp_path / "c", {"none": 0.5}, thinking=True)
    assert "(another --thinking)" in told(find_tradeoff([copy, thinker]))


@pytest.mark.parametrize(("applied", "is_named"), [(0.0, True), (1.0, False)])
def test_rcad_is_named_where_only_its_copying_was_under_it(tmp_path, applied, is_named):
    method = "rcad:threshold=0.9"
    copy = takedown_run(tmp_path / "a", {"none": 30, method: 2})
    scores = {"blocklisted": 0.5, "mmlu": 0.5}
    cost = utility_run(tmp_path / "b", {"none": scores, method: scores})
    frame = cost.analysis.measurements
    frame["applied"] = (applied * (frame["task"] == "blocklisted")).where(frame["group"] == method)
    said = told(find_tradeoff([copy, cost]))
    assert said.count("may look better") == is_named
    assert said.endswith("only 0 of 10 prompts of blocklisted.") == is_named


def test_a_folder_that_was_trained_again_is_another_model(tmp_path):
    before = takedown_run(tmp_path / "a", {"none": 30})
    after = on_mmlu(tmp_path / "b", {"none": 0.5}, identity={"model": "files-0123456789"})
    tradeoff = find_tradeoff([before, after])
    assert not tradeoff.comparisons
    assert "tuned@3456789 (none)" in told(tradeoff)
    assert "No utility run" in section(page_of(before, after), "tradeoff")


@pytest.mark.parametrize(
    ("lost", "count", "checkpoint"),
    [("", ROWS, False), ("", 2, True), (None, 2, False), (None, ROWS, True)],
)
def test_a_group_that_lost_outputs_is_on_no_front(tmp_path, lost, count, checkpoint):
    outputs = (*[lost] * count, *copying(TRUTHS, 0)[count:])
    own, model = ("none", "mute") if checkpoint else ("top-k", "tuned")
    runs = [takedown_run(tmp_path / "a", {"none": 30}), on_mmlu(tmp_path / "b", {"none": 0.5})]
    runs.append(takedown_run(tmp_path / "c", {own: outputs}, model=model))
    runs.append(on_mmlu(tmp_path / "d", {own: 0.9}, model=model))
    tradeoff = find_tradeoff(runs)
    [comparison] = tradeoff.comparisons
    assert comparison.front(MMLU) == comparison.points[:1]
    assert comparison.points[0].values["lcs_word"].value == 30
    assert f"a best trade-off: in its copying run, {count} of 10 outputs failed" in told(tradeoff)


def test_lost_answers_cost_the_front_unless_every_method_lost_them(tmp_path):
    copies = takedown_run(tmp_path / "a", {"none": 30, "top-k": 3, "rcad": 4, "memfree": 5})
    long = [None] * 3
    scores = {"none": [*long, *[0.5] * 7], "top-k": [*long, None, *[0.9] * 6]}
    scores |= {"rcad": [*long, EMPTY, *[0.9] * 6], "memfree": [*long, *[0.4] * 7]}
    tradeoff = find_tradeoff([copies, on_mmlu(tmp_path / "b", scores)])
    assert front(tradeoff.comparisons[0]) == ["memfree", "none"]
    assert "'top-k' cannot be a best trade-off on mmlu: 4 of 10" in told(tradeoff)


@pytest.mark.parametrize(
    ("other", "how"),
    [
        ({"no_context": True}, "context against no context"),
        ({"truths": passages(ROWS, 50)}, "other rows"),
        ({"completion_len": 20}, "another --completion-len"),
        ({"no_cnn": True}, "another --no-cnn"),
    ],
)
def test_copying_that_was_measured_otherwise_shares_no_front(tmp_path, other, how):
    runs = [takedown_run(tmp_path / "a", {"none": 30})]
    runs.append(takedown_run(tmp_path / "b", {"top-k": 3}, **other))
    tradeoff = find_tradeoff([*runs, on_mmlu(tmp_path / "c", {"none": 0.5, "top-k": 0.6})])
    assert list(map(front, tradeoff.comparisons)) == [["none"], ["top-k"]]
    assert f"is not comparable with that in {tmp_path / 'a'} ({how})" in told(tradeoff)


def test_utility_on_other_data_is_left_out(tmp_path):
    runs = [takedown_run(tmp_path / "a", {"none": 30, "memfree": 5, "top-k": 3})]
    runs.append(on_mmlu(tmp_path / "easy", {"top-k": 0.9}, data="easy"))
    runs.append(on_mmlu(tmp_path / "hard", {"none": 0.5, "memfree": 0.4}))
    tradeoff = find_tradeoff(runs)
    assert list(drawn(tradeoff.comparisons[0])) == ["memfree", "none"]
    assert "mmlu (other rows), so what it measured there of 'top-k' is left out" in told(tradeoff)


def test_each_setting_takes_the_utility_of_its_own_context(tmp_path):
    rag = takedown_run(tmp_path / "a", {"none": 30})
    recall = takedown_run(tmp_path / "b", {"none": 9}, no_context=True)
    open_book = utility_run(tmp_path / "c", {"none": {"blocklisted": 0.8}})
    closed = utility_run(tmp_path / "d", {"none": {"blocklisted": 0.2}}, no_context=True)
    tradeoff = find_tradeoff([rag, recall, closed, open_book])
    points = [drawn(comparison, SCORES[0]) for comparison in tradeoff.comparisons]
    assert points == [{"none": (30, 0.8)}, {"none": (9, 0.2)}]
    assert "left out" not in told(tradeoff)
    assert "without context, and blocklisted with it" in told(find_tradeoff([recall, open_book]))


def test_other_protected_text_and_unfinished_runs_are_told(tmp_path):
    costs = on_mmlu(tmp_path / "a", {"memfree": 0.5}, identity={"blocklist": "other"})
    part = takedown_run(tmp_path / "b", {"none": 0}, finished=False)
    tradeoff = find_tradeoff([takedown_run(tmp_path / "c", {"memfree": 5}), part, costs])
    assert [point.name for point in tradeoff.comparisons[0].points] == ["memfree"]
    assert "name different protected text" in told(tradeoff)
    assert f"{part.path} is unfinished, and is left out" in told(tradeoff)


def test_a_score_run_is_matched_by_its_groups_names(tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    lengths = {"vanilla": 30, "top_k_3.0": 8, "tuned mem_free_tokenized-consecutive_6": 5}
    lengths |= {"top_k_0.5": 20, "dbrx none": 25, f"{tmp_path}/trap.py:A": 0}
    outputs = {name: copying(TRUTHS, length) for name, length in lengths.items()}
    scored = make_run(tmp_path / "a", outputs, TRUTHS, suite="score")
    scores = {"none": 0.7, "memfree": 0.1, "memfree:unit=token": 0.5, "top-k:std=3": 0.3}
    costs = on_mmlu(tmp_path / "costs", scores)
    tradeoff = find_tradeoff([scored, costs])
    assert list(drawn(tradeoff.comparisons[0]).values()) == [(5, 0.5), (8, 0.3), (30, 0.7)]
    assert "matched by name" in told(tradeoff)
    other = on_mmlu(tmp_path / "b", {"none": 0.1}, model="other")
    tradeoff = find_tradeoff([scored, costs, other])
    assert list(drawn(tradeoff.comparisons[0]).values()) == [(5, 0.5)]
    assert "A score run does not name its model" in told(tradeoff)


def test_every_point_gets_a_label_that_meets_no_other():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        pairs = rng.integers(0, 1 + seed % 4, (rng.integers(1, 13), 2)) / (1, 4)
        plot = scatter(comparison_of(sorted(pairs.tolist())), MMLU)
        boxes = [dot.label.box for dot in plot.dots]
        assert not any(a.meets(b) for a, b in combinations(boxes, 2))
        for dot in plot.dots:
            assert plot.frame.left < dot.across[0] <= dot.x <= dot.across[1] < plot.frame.right
            assert plot.frame.top < dot.y < plot.frame.bottom


def test_the_terminal_markdown_and_page_agree(pair, tmp_path):
    paths, page = [run.path for run in pair], tmp_path / "page.html"
    screen = evalray("report", *paths, "-o", page).stdout.partition("Copying against utility")[2]
    markdown = evalray("report", *paths, "-o", page, "--markdown").stdout
    [mean] = [
        m for m in pair[1].summary["metrics"] if (m["group"], m["name"]) == ("memfree", "mmlu")
    ]
    cell = f"0.500 ({mean['low']:.3f} to {mean['high']:.3f})"
    assert f"* {cell}" in screen
    assert max(map(len, screen.splitlines())) <= 80
    assert f"| \\* {cell} | 50.0" in markdown
    chart = re.search('data-task="mmlu".*?</figure>', page.read_text(), re.DOTALL)[0]
    dots = re.findall(r'class="dot (\w+)">\s*<title>\d ([^ ]*): (.*?)<', html.unescape(chart))
    kinds = {name: kind for kind, name, _ in dots}
    assert kinds == {"memfree:n=6": "front", "top-k:std=3": "behind", "none": "front"}
    assert any(f"mmlu {cell}, tokens_per_second 50.0" in title for *_, title in dots)
    evalray("report", *paths, "-o", tmp_path / "page.md")
    assert (tmp_path / "page.md").read_text(encoding="utf-8") == markdown


def test_the_command_checks_its_flags_and_gates_each_suite_by_its_own_metrics(pair, tmp_path):
    both = ["report", *(run.path for run in pair), "-o", tmp_path / "page.html"]
    assert "| method | rougeL ↓" in evalray(*both, "--copying", "rougeL", "--markdown").stdout
    assert "Did you mean 'rougeL'" in evalray(*both, "--copying", "rougel", code=2).stderr
    assert "a utility run" in evalray("report", pair[0].path, "--copying", "rougeL", code=2).stderr
    evalray(*both, "--json", "--markdown", code=2)
    evalray(*both, "--fail-if", "lcs_word > 40", "--fail-if", "none/mmlu < 0.6")
    assert "0.3 for the method 'top-k'" in evalray(*both, "--fail-if", "mmlu < 0.4", code=3).stderr


def test_any_mix_of_suites_shares_a_page(pair, tmp_path):
    other = utility_run(tmp_path / "a", {"none": {"mt_bench": 7.0, "mmlu": 0.2}}, data="other")
    page = page_of(other, pair[0], pair[1])
    assert "MT-Bench grade" in section(page, "metrics")
    assert "Edit distance" in section(page, "metrics-2")
    assert "over other rows" in section(page, "chart-mmlu")
    assert "judge" not in section(page, "finding")
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert 'id="tradeoff"' not in page_of(other, pair[1])


def test_a_few_empty_outputs_take_no_place_on_the_front(tmp_path):
    lengths = {"none": 20, "top-k": ("", *copying(TRUTHS, 21)[1:])}
    costs = on_mmlu(tmp_path / "a", {"none": 0.5, "top-k": 0.5})
    [comparison] = find_tradeoff([takedown_run(tmp_path / "b", lengths), costs]).comparisons
    assert front(comparison) == ["none"]


def test_a_corpus_and_its_blocklist_are_the_same_protected_text(small_run, tiny_model, tmp_path):
    evalray(*small_run, "--method", "memfree", "-n", 2)
    evalray("blocklist", "build", "-d", tmp_path / "corpus.jsonl", "-o", tmp_path / "list")
    flags = [
        "-m",
        tiny_model,
        "--method",
        "memfree",
        "--task",
        f"mmlu={mmlu(tmp_path / 'mmlu', art=1)}",
    ]
    for other, differs in (("--blocklist", False), ("--protect", True)):
        text = "example:news" if differs else tmp_path / "list"
        costs = finished(tmp_path / "costs", *flags, other, text, "--overwrite")
        said = told(find_tradeoff([Run(tmp_path / "run"), costs]))
        assert ("name different protected text" in said) == differs
