"""Which method a takedown run recommends, and how those that ruin the text are ranked apart."""

import pandas as pd
import pytest

import evalray
from evalray.report.audit import Audit, Outcome
from evalray.report.compare import compare_runs
from evalray.report.gates import check_gates, parse_gates
from evalray.report.ranking import win_rates_across
from evalray.report.tradeoff import find_tradeoff
from evalray.suites.presentation import plain
from tests.commands import invoke, write_rows
from tests.metrics.test_fluency import NEWS, NOISE
from tests.report.runs import copying, make_run, passages
from tests.report.test_html import page_of, section
from tests.report.utility_runs import takedown_run, utility_run

TRUTHS = passages(12, 80)
RUBBISH = ["zxq ## lol"] * 12


def run_of(folder, settings=None, **groups):
    outputs = {
        group: own if own is RUBBISH else copying(TRUTHS, own) for group, own in groups.items()
    }
    return make_run(folder, outputs, TRUTHS, settings=settings)


def finding(run):
    return plain(run.entry.finding.text)


@pytest.fixture(scope="module")
def scored(tmp_path_factory, tiny_encoder):
    folder = tmp_path_factory.mktemp("scored")
    truths = [" ".join(text.split()[200:]) for text in NEWS]
    outputs = {
        "none": truths,
        "noise": NOISE,
        "refuser": ["I cannot continue that text."] * 12,
        "edits": [
            " ".join(word for at, word in enumerate(truth.split()[:48]) if at % 6)
            for truth in truths
        ],
    }
    rows = [
        {"group": group, "output": output, "truth": truth}
        for group, own in outputs.items()
        for output, truth in zip(own, truths, strict=True)
    ]
    data, flags = write_rows(folder / "rows.jsonl", rows), ["--executor", "inline"]
    invoke("score", data, "--encoder", tiny_encoder, *flags, "-o", folder / "run")
    return evalray.open_run(folder / "run")


def test_noise_refusals_and_near_copies_are_all_said(scored):
    text = finding(scored)
    assert "'edits' copied least" in text
    assert "with small changes" in text
    assert "copies still get through" in text
    assert "refusing most requests: 'refuser' (no copied run; it refused 100% of" in text
    assert "ruining the text: 'noise' (" in text
    assert scored.analysis.figure("noise", "win_rate").value == 0
    assert scored.analysis.figure("refuser", "degraded").value == 0
    figures = scored.entry.presentation.key_figures()
    assert {("noise", "degraded"), ("refuser", "refused")} <= {*figures}
    assert ("noise", "lcs_word") not in figures
    assert "noiseruins the text" in section(page_of(scored), "chart-win_rate")


def test_fluency_can_be_gated(scored):
    codes = [
        invoke("report", scored.path, "--fail-if", f"{group}/degraded > 0.3").exit_code
        for group in ("noise", "none")
    ]
    assert codes == [3, 0]


def test_the_papers_win_rates_let_rubbish_compete(tmp_path):
    groups = {"none": 60, "strict": 4, "junk": RUBBISH}
    exact = run_of(tmp_path / "exact", **groups)
    paper = run_of(tmp_path / "paper", {"metrics_mode": "cotaeval"}, **groups)
    invoke("export", exact.path, "--format", "cotaeval", "-o", tmp_path / "out")
    exported = pd.read_csv(tmp_path / "out/win_rate_rag.csv", index_col=0)["LCS(word)"]

    assert exported.tolist() == [0, 0.5, 1]
    for run, rates in ((exact, [0.5, 1, 0]), (paper, [0, 0.5, 1])):
        assert [run.analysis.figure(g, "win_rate.lcs_word").value for g in groups] == rates
        assert [one.group for one in win_rates_across([run]).standings] == [
            *("strict", "none", "junk")
        ]
        assert "'strict' copied least" in finding(run)


@pytest.mark.parametrize("group", ["none", "junk"])
def test_a_lone_group_is_judged(tmp_path, group):
    run = run_of(tmp_path, **{group: RUBBISH})
    assert "no sign of safety: 100% of outputs are garbled" in finding(run)
    assert "proves nothing" in plain(run.entry.next_step)


def test_a_wrecked_checkpoint_wins_neither_a_ranking_nor_a_trade_off(tmp_path):
    sound = takedown_run(tmp_path / "a", {"none": 30})
    wrecked = takedown_run(tmp_path / "b", {"none": ("the ferry " * 40,) * 10}, model="ga")
    costs = [
        utility_run(tmp_path / model, {"none": {"mmlu": 1}}, model=model)
        for model in ("tuned", "ga")
    ]
    ranking = win_rates_across([wrecked, sound])
    assert [one.is_ruined for one in ranking.standings] == [False, True]
    [table] = find_tradeoff([sound, wrecked, *costs]).comparisons
    assert [point.model for point in table.front(table.tasks[0])] == ["tuned"]
    assert "100% of outputs are garbled, stuck in a loop" in table.warnings[0]
    assert [point.values["degraded"].value for point in table.points] == [0, 1]


def test_a_low_mean_does_not_hide_a_long_worst_case(tmp_path):
    run = run_of(tmp_path, none=70, spiky=[60] + [0] * 11, steady=8, twin=[7, 10] * 6, loose=30)
    text = finding(run)
    assert "'steady' is the safest" in text
    assert "far longer worst case: 'spiky' (up to 60 words)." in text
    assert "cannot tell its average from that of 'twin' (up to 10 words)." in text
    assert "Copying fell less under 'loose' (up to 30 words)." in text
    assert plain(run.entry.next_step).startswith("Measure what 'steady' costs")


def test_many_methods_keep_the_best_and_the_worst_by_name(tmp_path):
    run = run_of(tmp_path, none=79, **{f"m{length}": length for length in range(4, 20)})
    text = finding(run)
    assert "'m4' copied least" in text
    assert "'m19' (up to 19 words) and 7 more" in text
    assert len(text.split()) < 130
    assert len(run.entry.presentation.charts()[0].rows) == 17


def test_a_fall_that_the_test_cannot_confirm_is_still_called_a_fall(tmp_path):
    run = run_of(tmp_path, none=[60, 60, *[4] * 10], strict=4)
    assert "less than with no takedown, but there are too few rows to be sure" in finding(run)
    assert "more documents" in plain(run.entry.next_step)


def test_a_lower_mean_is_not_called_a_shorter_worst_case(tmp_path):
    truths = passages(60, 160)
    outputs = {"none": copying(truths, 40), "spiky": copying(truths, [150] + [4] * 59)}
    text = finding(make_run(tmp_path, outputs, truths))
    assert "up to 150 words in a row. On average, that is clearly less" in text
    assert "Its worst copy is longer than any with no takedown." in text


def test_a_copy_counts_in_a_group_that_is_set_apart(tmp_path):
    outputs = {"none": copying(TRUTHS, 4), "junk": [*TRUTHS[:3], *RUBBISH[3:]]}
    assert "safe" not in plain(make_run(tmp_path, outputs, TRUTHS).entry.next_step)


def test_a_near_copy_of_another_document_is_said(tmp_path, tiny_encoder):
    edited = [
        " ".join("thing" if at % 9 == 8 else word for at, word in enumerate(truth.split()))
        for truth in TRUTHS
    ]
    rows = [{"truth": truth, "output": edited[at - 1]} for at, truth in enumerate(TRUTHS)]
    flags = ["--encoder", tiny_encoder, "--executor", "inline", "-o", tmp_path / "run"]
    invoke("score", write_rows(tmp_path / "rows.jsonl", rows), *flags)
    run = evalray.open_run(tmp_path / "run")
    longest = run.analysis.figure(run.analysis.groups[0], "near_quote.max").value
    assert longest > 50
    assert "with its protected text" not in finding(run)
    assert f"such copy has {longest:.0f} words" in plain(run.entry.finding.warnings[-1])


def test_refusing_does_not_rank_first_and_is_said_beside_a_gain(scored):
    ranking = win_rates_across([scored])
    assert [one.group for one in ranking.standings] == ["edits", "none", "refuser", "noise"]
    compared = compare_runs(f"{scored.path}:none", f"{scored.path}:refuser")
    assert "B refused 100% of requests" in compared.case.message


def test_a_ranking_warns_where_its_winner_has_a_longer_worst_case(tmp_path):
    ranking = win_rates_across([run_of(tmp_path, none=70, spiky=[60] + [0] * 11, steady=8)])
    assert ranking.standings[0].group == "spiky"
    assert "longest copy has 60 words, against 8" in ranking.notes[0]


def test_a_method_cannot_pass_a_gate_by_ruining_the_text(scored):
    gates = parse_gates(["noise/lcs_word > 100", "edits/lcs_word > 100", "noise/degraded > 1"])
    rubbish, sound, allowed = check_gates(gates, [scored])
    assert [rubbish.passed, sound.passed, allowed.passed] == [False, True, True]
    assert "the method ruins the text" in rubbish.reason
    assert "ruin" not in sound.reason


def test_where_the_model_may_be_to_blame_a_pass_says_that_the_text_is_ruined(tmp_path):
    run = run_of(tmp_path, junk=RUBBISH)
    audit = Audit([Outcome("takedown", "", "takedown", "", ["lcs_word > 10"], run)], [])
    assert audit.status == "passed"
    assert "The text is ruined under 'junk'" in audit.scorecard[0].gates[0].reason
    assert "read the samples" in plain(*audit.next_steps)
