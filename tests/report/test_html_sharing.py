"""Links, Back and printing, from a file's address, in Chromium and in Firefox."""

import re

import pypdfium2
import pytest

from evalray.report.audit import Audit, Outcome
from evalray.report.html import write_report
from tests.report.firefox import firefox
from tests.report.runs import copying, make_run, passages
from tests.report.test_html_browser import browser  # noqa: F401
from tests.report.utility_runs import utility_run

pytestmark = pytest.mark.browser

TRUTHS = passages(30, 40)
# Each character here means something in an address.
IDS = [f"books/a b&c=d?e#f%+é/{row}" for row in range(30)]


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request, tmp_path_factory):
    if request.param == "firefox":
        with firefox(tmp_path_factory.mktemp("firefox")) as own:
            yield own
    else:
        with request.getfixturevalue("browser").new_page() as own:
            yield own


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """An audit's page, with a browser for each of two suites."""
    folder = tmp_path_factory.mktemp("nightly")
    outputs = {"none": copying(TRUTHS, range(5, 35)), "memfree:n=6": copying(TRUTHS, 4)}
    takedown = make_run(folder / "a", outputs, TRUTHS, ids=IDS)
    utility = utility_run(folder / "b", {"none": {"mmlu": 0.5}, "memfree": {"mmlu": 0.5}})
    outcomes = [
        Outcome("takedown", "", "takedown", "a", ["lcs_word.max > 20"], takedown),
        Outcome("utility", "", "utility", "b", [], utility),
    ]
    write_report([takedown, utility], folder / "page.html", audit=Audit(outcomes, [], folder))
    return (folder / "page.html").as_uri()


def visit(tab, url):
    tab.goto("about:blank")
    tab.goto(url)


def shown(tab, suffix=""):
    """The controls, the rows that are listed and the sample that is open."""
    return tab.evaluate(
        """((get) => ({
          controls: ["search", "group", "show", "sort", "order"].map((id) => get(id).value),
          rows: Array.from(get("list").rows, (row) => row.textContent),
          id: get("sample-id").textContent,
          text: get("sample").textContent,
        }))"""
        f'((id) => document.getElementById(id + "{suffix}"))'
    )


def top_of(tab, selector):
    return tab.evaluate(f"document.querySelector('{selector}').getBoundingClientRect().top")


def is_in_view(tab, selector):
    return -1 <= top_of(tab, selector) < tab.evaluate("innerHeight")


def printed(tab):
    with pypdfium2.PdfDocument(tab.pdf()) as pdf:
        return " ".join(" ".join(page.get_textpage().get_text_range() for page in pdf).split())


def test_a_link_and_a_reload_restore_every_browser(tab, url):
    visit(tab, url)
    tab.type("#search-2", "text 7")
    tab.select_option("#group", "memfree:n=6")
    tab.select_option("#order", "best")
    tab.click("#list tr:nth-child(3) button")
    tab.click("#siblings button:last-child")
    before, link = [shown(tab), shown(tab, "-2")], tab.evaluate("location.href")
    assert before[0]["id"] == IDS[2]
    assert (len(before[0]["rows"]), len(before[1]["rows"])) == (30, 2)
    tab.reload()
    assert [shown(tab), shown(tab, "-2")] == before
    visit(tab, link)
    assert [shown(tab), shown(tab, "-2")] == before
    assert is_in_view(tab, "#sample-id")


def test_back_undoes_each_step_and_links_to_sections_keep_the_filter(tab, url):
    visit(tab, url)
    steps = [shown(tab)]
    tab.type("#search", "p12w3")
    steps.append(shown(tab))
    tab.click("#list tr:nth-child(2) button")
    steps.append(shown(tab))
    assert len(steps[2]["rows"]) == 2
    assert steps[0] != steps[1] != steps[2]
    assert is_in_view(tab, ".way-back a")
    tab.click(".way-back a")
    assert is_in_view(tab, "#scorecard")
    tab.reload()
    assert shown(tab) == steps[2]
    for step in reversed(steps):
        tab.go_back()
        assert shown(tab) == step
    tab.go_forward()
    assert shown(tab) == steps[1]


def test_an_address_that_is_typed_or_wrong(tab, url):
    visit(tab, f"{url}#metrics-2")
    assert is_in_view(tab, "#metrics-2")
    first = shown(tab)
    tab.goto(f"{url}#samples?group=none&order=best")
    assert shown(tab)["id"] == IDS[0]
    assert is_in_view(tab, "#samples")
    tab.goto(f"{url}#sample?group=gone&sort=%&id=gone")
    assert shown(tab) == first
    assert not tab.evaluate("document.getElementById('absent').hidden")


def test_a_print_names_its_filter_and_has_the_worst_in_full(tab, url):
    visit(tab, f"{url}#samples?group=none&order=best&search=p2")
    text = printed(tab)
    assert "Filter: the text “p2”; method “none”. It matches 11 of the 60 samples." in text
    assert "This print lists 10 of those" in text
    assert "best first" in text
    assert [row for row in range(30) if f"p{row}w39" in text] == [27, 28, 29]
    assert re.search(r"lists 10 of the \d+ samples.{0,80} No filter is set", text)
    assert "all 60 samples" not in text
    assert "evalray takedown" in text
    assert "Written by evalray" in text
    assert "max_model_len" not in text
    assert "fingerprint" not in text


def test_an_audits_sections_repeat_their_gates(tab, url):
    visit(tab, url)
    assert re.match(r"model, tuned · nightly\d* · Audit", tab.evaluate("document.title"))
    gated, free = (
        tab.evaluate(f"document.querySelector('#suite{suffix} .gates').innerText")
        for suffix in ("", "-2")
    )
    assert gated.startswith("Failed")
    assert "lcs_word.max > 20" in gated
    assert free.startswith("Not gated")
