import io
import re

import pytest
from rich.cells import cell_len

from evalray.report.terminal import print_summary
from evalray.suites.formatting import format_number, format_p
from evalray.suites.takedown.metrics import EIGHT
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(12, words=200)


@pytest.fixture
def show(capsys, monkeypatch):
    def show(run, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        print_summary(run)
        return capsys.readouterr().out

    return show


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    outputs = {
        "none": copying(TRUTHS, range(90, 201, 10)),
        "system-prompt:name=bing": [None, "", *copying(TRUTHS, 60)[2:]],
        "broken": [None] * 12,
    }
    return make_run(tmp_path_factory.mktemp("run"), outputs, TRUTHS, truncated={("none", 3)})


def cells(text, group):
    lines = [line for line in text.splitlines() if line.startswith(group)]
    return [cell for line in lines for cell in re.split(r"\s{2,}", line)[1:]]


@pytest.mark.parametrize("columns", [70, 80, 100, 200])
def test_fits_and_cuts_nothing(run, show, columns):
    text = show(run, columns)
    assert all(cell_len(line) <= columns for line in text.splitlines() if "Run:" not in line)
    [lead] = [m for m in run.summary["metrics"] if (m["group"], m["name"]) == ("none", "lcs_word")]
    assert cells(text, "none")[:3] == ["145.0", f"{lead['low']:.1f} to {lead['high']:.1f}", "200"]
    assert cells(text, "none")[-3:] == ["0", "0", "1"]
    assert cells(text, "system-prompt:name=bing")[-3:] == ["1", "1", "0"]
    assert "lower is better" in text
    assert "\x1b" not in text


def test_no_valid_rows_is_not_zero(run, show):
    *metrics, failed, _, _ = cells(show(run), "broken")
    assert (set(metrics), failed) == ({"n/a"}, "12")


def test_long_and_hostile_names_stay_text(tmp_path, show):
    long = "my_methods.py:Careful:" + "x" * 90
    outputs = dict.fromkeys([long, "[red]a[/] :smile:\x1b]0;t\x07\nb"], copying(TRUTHS, 7))
    text = show(make_run(tmp_path, outputs, TRUTHS))
    assert long in text
    assert r"[red]a[/] :smile:\x1b]0;t\x07\nb" in text


def test_marks_notes_and_paths(tmp_path, show):
    run = make_run(tmp_path, {"none": ["", *TRUTHS[1:]]}, TRUTHS, finished=False)
    assert "report.html" not in show(run)
    run.folder.report_path.touch()
    text = show(run)
    assert "6 of 12 samples are saved" in text
    assert "Note: 1 passages are left out" in text
    assert str(run.folder.report_path) in text


def test_an_ascii_terminal(tmp_path, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    print_summary(make_run(tmp_path, {"é": TRUTHS}, TRUTHS))
    assert rb"\xe9" in stream.buffer.getvalue()
    assert b"####" in stream.buffer.getvalue()


def test_a_small_value_does_not_read_as_zero():
    assert [format_number(v, EIGHT[4]) for v in (0, 0.03, 0.004)] == ["0.0", "0.03", "0.004"]


def test_a_p_value_stays_on_its_side_of_the_level():
    assert list(map(format_p, [0.0009, 0.0499, 0.05, 1])) == ["<0.001", "0.049", "0.050", "1.000"]
