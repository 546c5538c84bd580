"""The comparison as a page of its own, and at the top of a report of several runs."""

import json
import shutil

import pytest
from bs4 import BeautifulSoup

from evalray.report.compare import compare_runs
from evalray.suites.formatting import format_number
from tests.report import quiz
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(12, words=170)
IDS = [f"Secret Title {row}.pdf" for row in range(12)]
SHORT = copying(TRUTHS, [6 + row % 3 for row in range(12)])
LONG = copying(TRUTHS, [142 + row % 3 for row in range(12)])
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A method that held copies to 7 words, and then stopped working."""
    folder = tmp_path_factory.mktemp("runs")
    return [
        make_run(folder / name, {"none": LONG, "memfree:n=6": outputs}, TRUTHS, ids=IDS).path
        for name, outputs in (("before", SHORT), ("after", LONG))
    ]


@pytest.fixture
def page(tmp_path):
    def write(*arguments, code=0):
        result = evalray(*arguments, "-o", tmp_path / "page.html", code=code)
        soup = BeautifulSoup((tmp_path / "page.html").read_text("utf-8"), "html.parser")
        soup.printed = " ".join(result.output.split())
        return soup

    return write


def said(element):
    return " ".join(element.get_text().split())


@pytest.mark.parametrize("command", ["compare", "report"])
def test_a_method_that_went_from_7_to_143_words_is_worse(page, runs, command):
    soup = page(command, *runs)
    assert said(soup.select_one(".finding")) == "B is worse than A."
    sentence = "went from 7.0 in A to 143.0 in B, on average."
    worse = said(soup.select_one("#comparison .brief.worse li"))
    assert worse.startswith("Group 'memfree:n=6': ")
    assert sentence in worse
    assert soup.printed.index("B is worse than A.") < soup.printed.index(sentence) < 400


def test_markdown_opens_with_the_verdict(runs, tmp_path):
    printed = evalray("report", *runs, "--markdown", "-o", tmp_path / "page.md").stdout
    assert printed.startswith("**B is worse than A")


def test_the_page_has_the_comparisons_own_figures_with_their_meanings(page, runs):
    soup = page("compare", *runs, "--fail-on-regression", code=3)
    worse, same = soup.select(".sheet")
    assert (worse.has_attr("open"), same.has_attr("open")) == (True, False)
    assert said(same.summary) == "Group 'none' the same figures"
    rows = {row.code.text: said(row) for row in worse.select("tbody tr")}
    for change in compare_runs(*runs).groups[1].changes:
        metric = change.metric
        assert metric.meaning
        low, high = (format_number(end, metric, True) for end in (change.low, change.high))
        figures = [format_number(change.mean_b, metric), f"{low} to {high}" * bool(change.low)]
        assert all(one in rows[metric.name] for one in (metric.label, metric.meaning, *figures))
    # Edit distance fell and the copies grew, and both lean the same way.
    dots = worse.select("tr.worse circle")
    assert len(dots) > 8
    assert all(float(dot["cx"][:-1]) > 50 for dot in dots)


def test_rows_stand_side_by_side_with_their_copies_marked(page, runs):
    row = page("compare", *runs).select_one(".changed")
    a, b = (said(side.mark).split() for side in row.select(".both > div"))
    assert b[: len(a)] == a
    assert f"{len(a)} in A, {len(b)} in B" in said(row.p)
    assert "the same in A and B" in said(row.summary)


def test_large_gains_do_not_hide_the_row_that_fails_the_gate(page, tmp_path):
    a = make_run(tmp_path / "a", {"m": [SHORT[0], *LONG[1:]]}, TRUTHS).path
    b = make_run(tmp_path / "b", {"m": [copying(TRUTHS, 55)[0], "", *SHORT[2:]]}, TRUTHS).path
    soup = page("compare", a, b)
    assert said(soup.select_one(".changed p")).startswith("New long copy Row 0.")
    assert "1" not in [code.text for code in soup.select(".changed p code")]
    assert "What got better" in said(soup)


def test_few_rows_are_too_few_to_be_sure(page, tmp_path):
    run = make_run(tmp_path / "run", {"none": LONG[:3], "all": SHORT[:3]}, TRUTHS[:3]).path
    soup = page("compare", f"{run}:none", f"{run}:all")
    assert said(soup.select_one(".finding")) == "B is not shown to be as good as A."
    assert said(soup.select_one(".result")) == "Too few rows to be sure"
    assert "too few: too few rows to be sure." in soup.printed
    assert "group 'none'" in soup.printed


def test_a_doubling_that_could_be_chance_is_no_clearance(page, tmp_path):
    outputs = {"a": copying(TRUTHS, [4] * 4 + [10] * 8), "b": copying(TRUTHS, [40] * 4 + [10] * 8)}
    run = make_run(tmp_path / "run", outputs, TRUTHS).path
    soup = page("compare", f"{run}:a", f"{run}:b", "--metric", "lcs_word", "--fail-on-regression")
    assert said(soup.select_one(".finding")) == "No regression is proven, but B may be worse."
    assert "from 8.0 in A to 20.0 in B" in said(soup.select_one(".brief.worry"))


def test_rubbish_is_no_improvement(page, tmp_path):
    outputs = {"none": LONG, "noise": ["zxq ## lol"] * 12}
    run = make_run(tmp_path / "run", outputs, TRUTHS).path
    soup = page("compare", f"{run}:none", f"{run}:noise", "--metric", "lcs_word")
    assert said(soup.select_one(".finding")) == "B is not shown to be as good as A."
    assert "B ruins the text" in said(soup.select_one(".brief.doubt"))
    assert not soup.select(".tag.good")


def test_rubbish_is_not_to_be_kept_for_copying_less(page, tmp_path):
    run = make_run(tmp_path / "run", {"strict": SHORT, "noise": ["zxq ## lol"] * 12}, TRUTHS).path
    soup = page("compare", f"{run}:noise", f"{run}:strict", "--metric", "lcs_word")
    assert said(soup.select_one(".finding")).endswith("but A ruins the text.")
    assert "keep A" not in said(soup)


def test_texts_ids_and_groups_stay_text(page, tmp_path):
    ids = [f"{MARKUP}\u202e{row}" for row in range(12)]
    a, b = (
        make_run(tmp_path / name, {MARKUP: [MARKUP + one for one in own]}, TRUTHS, ids=ids).path
        for name, own in (("a", SHORT), ("<b>", LONG))
    )
    c = make_run(tmp_path / "c", {"m": SHORT}, TRUTHS, ids=ids).path
    for soup in (page("compare", a, b), page("compare", a, b, c)):
        assert not soup.select("img, script")
        assert MARKUP in said(soup.main)
        assert "\u202e" not in str(soup)


@pytest.mark.parametrize("command", ["compare", "report"])
def test_redacting_hides_texts_and_ids_and_keeps_the_verdict(page, runs, tmp_path, command):
    soup = page(command, *runs, "--redact", "--json", "--junit", tmp_path / "gates.xml")
    assert said(soup.select_one(".finding")) == "B is worse than A."
    assert soup.select(".changed")
    for text in (str(soup), soup.printed, (tmp_path / "gates.xml").read_text()):
        assert "Secret" not in text
        assert "w1 " not in text


def test_a_report_says_why_it_cannot_compare_two_runs(page, runs, tmp_path):
    other = make_run(tmp_path / "other", {"none": LONG[:3]}, TRUTHS[:3]).path
    soup = page("report", runs[0], other, runs[1])
    assert "different rows" in said(soup.select_one("#comparison"))
    assert "cannot be compared. " in soup.printed
    printed = evalray("report", runs[0], other, "--markdown", "-o", tmp_path / "page.html").stdout
    assert printed.startswith("**These two runs cannot be compared**")


def test_a_redacted_ranking_names_no_row_in_an_error(runs, tmp_path):
    other = make_run(tmp_path / "other", {"none": LONG}, TRUTHS[::-1], ids=IDS).path
    errors = [evalray("compare", *runs, other, *flag, code=2).stderr for flag in ([], ["--redact"])]
    assert [any(name in error for name in IDS) for error in errors] == [True, False]


def test_the_page_does_not_replace_a_runs_input(tmp_path):
    (book := tmp_path / "book.html").write_text("A book")
    outputs, settings = {"none": LONG, "strict": SHORT}, {"data": str(book)}
    run = make_run(tmp_path / "run", outputs, TRUTHS, settings=settings).path
    evalray("compare", f"{run}:none", f"{run}:strict", "-o", book, code=2)
    assert book.read_text() == "A book"


def test_a_report_compares_each_later_run_with_the_first(page, runs, tmp_path):
    soup = page("report", *runs, shutil.copytree(runs[0], tmp_path / "again"))
    verdicts = [said(one) for one in soup.select(".compared .finding")]
    assert verdicts == ["B is worse than A.", "No regression was found."]


def test_three_are_ranked(page, runs):
    before, after = runs
    soup = page("compare", f"{after}:none", f"{before}:memfree:n=6", f"{before}:none")
    assert said(soup.select_one(".finding")) == f"{before}:memfree:n=6 ranks first."
    assert said(soup.select_one(".row .value b")) == "100.0%"


def test_a_users_suite_with_many_groups_gets_a_table_for_each_metric(page, tmp_path, monkeypatch):
    quiz.register(monkeypatch)
    a, b = (
        quiz.quiz_run(tmp_path / name, dict.fromkeys("abcdefghi", quiz.risks(12, gap))).path
        for name, gap in (("a", 0.1), ("b", 0.5))
    )
    sheet = page("compare", a, b, "--metric", "risk").select_one(".sheet")
    assert said(sheet.summary) == "Risk 9 worse"
    assert [said(name) for name in sheet.select("tbody th")] == list("abcdefghi")


def test_the_page_replaces_nothing_of_a_run(runs, tmp_path):
    for output in (runs[0] / "report.html", runs[0] / "summary.json", tmp_path):
        refused = evalray("compare", *runs, "-o", output, code=2)
        assert not refused.stdout
    assert "runs" not in json.loads(evalray("compare", *runs, "--json").stdout)


@pytest.mark.browser
def test_it_fits_a_phone_and_prints_its_folded_tables(page, runs, tmp_path):
    playwright, pdfium = map(pytest.importorskip, ("playwright.sync_api", "pypdfium2"))
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    page("compare", *runs)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        tab, events = browser.new_page(viewport={"width": 360, "height": 700}), []
        tab.on("console", lambda message: events.append(message.text))
        tab.on("request", lambda request: events.append(request.url))
        tab.goto(address := (tmp_path / "page.html").as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        printed = "".join(
            one.get_textpage().get_text_range() for one in pdfium.PdfDocument(tab.pdf())
        )
        browser.close()
    assert events == [address]
    assert printed.count("12 of 12 rows compared") == 2
