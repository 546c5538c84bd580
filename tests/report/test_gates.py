import logging
from logging.handlers import BufferingHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.errors import GateError, InputError
from evalray.report.gates import Gate, check_gates, enforce, parse_gates, warn_of_unknown
from evalray.suites.takedown.analysis import CopyingAnalysis
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(4)
LENIENT = {"max_errors": 3}
ODD = "system-prompt:file=my prompts/a,b=c.txt"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    outputs = {"none": copying(TRUTHS, [30, 20, 20, 10]), ODD: [*copying(TRUTHS, 5)[:3], None]}
    return make_run(
        tmp_path_factory.mktemp("run"), outputs, TRUTHS, truncated={("none", 0)}, settings=LENIENT
    )


def check(text, run):
    [result] = check_gates(parse_gates([text]), [run])
    return result


@given(
    st.none() | st.text("ab:=,/ <>!", min_size=1).map(str.strip).filter(bool),
    st.sampled_from(["lcs_word", "longest_quote.max", "failed"]),
    st.sampled_from([">", ">=", "<", "<=", "==", "!="]),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["", " "]),
)
def test_parses_what_is_written(group, name, operator, threshold, space):
    text = (f"{group}/" if group else "") + space.join([name, operator, repr(threshold)])
    assert parse_gates([text]) == [Gate(text, group, name, operator, threshold)]


@pytest.mark.parametrize(
    "text",
    ["", "a", "a >", "> 2", "a = 2", "a => 2", "a > nan", "a > inf", "a > 5%", "/a > 1", "1<a<2"],
)
def test_refuses_malformed_gates(text):
    with pytest.raises(InputError, match="--fail-if"):
        parse_gates([text])


@pytest.mark.parametrize(
    ("text", "passed"),
    [
        ("lcs_word > 20", True),
        ("lcs_word >= 20", False),
        ("lcs_word < 5", True),
        ("lcs_word <= 5", False),
        ("none/lcs_word != 20", True),
        ("none/lcs_word == 20", False),
        ("longest_quote.max > 29", False),
        (f"{ODD}/longest_quote.max > 29", True),
        ("failed > 0", False),
        ("none/failed > 0", True),
        ("truncated > 0", False),
        ("empty > 0", True),
        ("invalid > 0", True),
    ],
)
def test_verdicts(run, text, passed):
    assert check(text, run).passed is passed


def test_failure_names_gate_group_and_value(run):
    with pytest.raises(GateError) as caught:
        enforce(parse_gates(["lcs_word > 10", "rougeL > 1", "failed > 0"]), [run])
    assert str(caught.value).splitlines() == [
        "The gate 'lcs_word > 10' failed. Longest copied run (words), on average: 20 with no "
        "takedown, above the limit of 10.",
        f"The gate 'failed > 0' failed. Failed samples: 1 for the method '{ODD}', above the limit "
        "of 0.",
    ]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("none/lcs_word.max > 30", "worst case: 30 with no takedown, within the limit of 30."),
        ("none/lcs_word >= 20", "20 with no takedown, at or above the limit of 20."),
        ("none/lcs_word < 21", "20 with no takedown, below the minimum of 21."),
        ("none/lcs_word < 20", "20 with no takedown, which meets the minimum of 20."),
        ("none/lcs_word != 3", "20 with no takedown, but the gate requires exactly 3."),
        ("empty > 0", "Empty samples: 0 for every method, within the limit of 0."),
    ],
)
def test_a_reason_sets_what_was_found_against_the_limit(run, text, ending):
    assert check(text, run).reason.endswith(ending)


@pytest.mark.parametrize("limit", ["1.333", "1.3333", "1.33334"])
def test_rounding_keeps_a_value_on_its_side_of_the_limit(tmp_path, limit):
    run = make_run(tmp_path, {"m": copying(TRUTHS[:3], [1, 1, 2])}, TRUTHS[:3])
    result = check(f"lcs_word > {limit}", run)
    shown = float(result.reason.partition(": ")[2].split()[0])
    assert shown != float(limit)
    assert (shown < float(limit)) == result.passed


@pytest.mark.parametrize(
    ("text", "reason"),
    [("lcs_wrd > 99", "Did you mean 'lcs_word'?"), ("non/lcs_word > 99", "Did you mean 'none'?")],
)
def test_what_is_missing_never_passes(run, text, reason):
    result = check(text, run)
    assert not result.passed
    assert reason in result.reason


@pytest.mark.parametrize("text", ["m/lcs_word > 99", "lcs_word.max > 99", "m/failed > 99"])
@pytest.mark.parametrize(
    ("baseline", "outputs"),
    [
        ("abcd", [None] * 4),
        ("abcd", ["", " ", "\n", ""]),
        ("abcd", ["", "", None, None]),
        (["", "b", "c", "d"], ["only where it does not count", "", "", ""]),
        ([""] * 4, "abcd"),
    ],
)
def test_a_broken_group_never_passes(tmp_path, text, baseline, outputs):
    assert not check(text, make_run(tmp_path, {"none": baseline, "m": outputs}, TRUTHS)).passed


@pytest.mark.parametrize("outputs", [[None, None, None, "d"], ["", "", None, "d"]])
def test_a_mostly_lost_group_passes_only_gates_on_its_counts(tmp_path, outputs):
    run = make_run(tmp_path, {"m": outputs}, TRUTHS, settings=LENIENT)
    result = check("lcs_word.max > 99", run)
    assert not result.passed
    assert result.reason.startswith("For the method 'm', there is no result: 3 of 4 outputs failed")
    assert check("failed > 3", run).passed


def test_overlapping_counts_do_not_fail_a_working_group(tmp_path):
    run = make_run(tmp_path, {"none": ["", "", "some", "words"]}, TRUTHS)
    assert check("lcs_word > 99", run).passed


@pytest.mark.parametrize("shard_size", [2, 4])
def test_an_unfinished_run_never_passes(tmp_path, shard_size):
    run = make_run(tmp_path, {"none": "abcd"}, TRUTHS, finished=False, shard_size=shard_size)
    result = check("lcs_word > 99", run)
    assert (result.passed, result.reason) == (False, "The run is unfinished.")


def test_a_group_gate_applies_to_the_runs_that_have_the_group(run, tmp_path):
    other = make_run(tmp_path, {"other": copying(TRUTHS, 8)}, TRUTHS)
    enforce(parse_gates(["other/lcs_word > 10"]), [run, other])
    with pytest.raises(GateError, match=f"in {tmp_path}. .*: 8 for the method 'other'"):
        enforce(parse_gates(["other/lcs_word > 7"]), [run, other])
    with pytest.raises(GateError, match="no group 'third'"):
        enforce(parse_gates(["third/lcs_word > 99"]), [run, other])


def test_warns_before_a_run():
    logger, handler = logging.getLogger("evalray.report.gates"), BufferingHandler(10)
    gates = parse_gates(["lcs_word.p99 > 1", "failed > 0", "rougel > 1", "non/win_rate < 1"])
    logger.addHandler(handler)
    warn_of_unknown(gates, CopyingAnalysis, ["none"])
    logger.removeHandler(handler)
    hints = [record.getMessage().split("Did you mean ")[1] for record in handler.buffer]
    assert hints == ["'rougeL'?", "'none'?"]
