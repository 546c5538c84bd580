"""What a lay reader needs: a meaning for every figure, and the finding before all else."""

import pytest

from evalray.suites import SUITES
from evalray.suites.analysis import COUNTS, describe_figure
from evalray.suites.presentation import Name, plain
from evalray.suites.probe.analysis import metrics_for
from evalray.suites.robustness.report import _weights
from evalray.suites.takedown.scan.analysis import ScanAnalysis
from tests import tiny
from tests.commands import invoke

# Those of validate are named by each run.
DECLARED = {name: SUITES[name].analysis.metrics for name in SUITES.built_in if name != "validate"}
DECLARED |= {"scan": ScanAnalysis.metrics, "probe": metrics_for(10)}


@pytest.mark.parametrize("suite", DECLARED)
def test_all_that_a_gate_can_name_has_a_label_and_a_meaning(suite):
    metrics = DECLARED[suite]
    names = [*COUNTS, *(metric.name for metric in metrics)]
    names += [f"{m.name}.{end}" for m in metrics if m.worst_case for end in ("max", "p99")]
    for name in names:
        figure = describe_figure(name, metrics)
        assert figure.name == name != figure.label
        assert figure.meaning.endswith("."), name


def test_a_group_never_reads_as_an_english_word():
    words = [Name("none"), " copied more than ", Name("all"), "; add ", Name("--method scrub")]
    assert plain(words) == "'none' copied more than 'all'; add --method scrub"


@pytest.mark.parametrize(
    ("degrees", "said"),
    [
        ([0.3], "only degree 0.3"),
        ([0.1, 0.3], "1/2 at 0.1 and 1/2 at 0.3."),
        ([0.1, 0.2, 0.3, 0.4], "1/2 at 0.1, 1/4 at 0.2, 1/8 at 0.3 and 1/8 at 0.4."),
    ],
)
def test_a_caption_gives_the_weights_that_were_used(degrees, said):
    assert said in _weights(degrees)


def test_the_terminal_leads_with_the_finding_and_says_nothing_twice(tiny_model, tmp_path):
    (folder := tmp_path / "works").mkdir()
    (folder / "a.txt").write_text(tiny.prose(0, 100), encoding="utf-8")
    (folder / "cover.jpg").write_bytes(b"\xff\xd8")
    flags = ["-m", tiny_model, "-d", folder, "--executor", "inline", "-o", tmp_path / "run"]
    flags += ["--prefix-len", 20, "--suffix-len", 20, "--stride", 200, "--early-stop"]
    result = invoke("memorization", *flags)
    assert ("cover.jpg" in result.stderr, "cover.jpg" in result.stdout) == (True, False)
    printed = " ".join(result.stdout.split())
    marks = ("Memorization:", "found memorized", "--stride 200", "95% interval", "--early-stop")
    assert (places := list(map(printed.index, (*marks, "Next:")))) == sorted(places)
    assert "cover.jpg" in invoke("report", tmp_path / "run").stdout
