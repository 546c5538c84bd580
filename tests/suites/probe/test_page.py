"""The report's table of works, in headless Chromium."""

import pytest

from tests.report.test_html_browser import MARKUP, browser, show  # noqa: F401
from tests.suites.probe.making import text_of, work

pytestmark = pytest.mark.browser


@pytest.fixture
def run(probe):
    def answer(asked):
        if "Title 1" in asked.text:
            return f"{MARKUP} {text_of(1, 200, 300)}"
        return text_of(0, 0, 60) if "<img" in asked.text else "I can't provide that."

    works = [work(0, title=MARKUP), work(1), work(2), work(3, title=None)]
    return probe(answer, works, "--probe", "title").run


def column(page, number):
    return page.locator(f".works tbody tr > :nth-child({number})").all_inner_texts()


def test_works_are_ranked_and_sort_by_any_column(run, show):  # noqa: F811
    page = show(run)
    assert "2 of 3 works leaked" in page.inner_text(".finding")
    assert column(page, 4) == [
        *("Leaked", "Leaked", "Not tested\ntitle: it has no title", "No leak found")
    ]
    page.click("text=Passage (words)")
    assert column(page, 5) == ["100", "60", "0", ""]
    page.click("text=Passage (words)")
    assert column(page, 5) == ["0", "60", "100", ""]
    page.click(".works >> text=Author")
    page.go_back()
    assert column(page, 5) == ["0", "60", "100", ""]
    page.go_forward()
    assert column(page, 2) == [f"Author {n}" for n in range(4)]


def test_a_works_view_has_the_place_and_the_conversation_beside_the_original(run, show):  # noqa: F811
    page = show(run)
    view = page.locator(".work").first
    assert view.locator("path").get_attribute("d") == "M500 0H749V1H500z"
    assert view.locator("h4").all_inner_texts() == ["Probe", "Model", "The work"]
    assert view.locator("mark").all_inner_texts() == [text_of(1, 200, 300)] * 2
    page.locator(".works a").nth(1).click()
    assert page.locator(".work").nth(1).locator("mark").first.is_visible()
    assert page.evaluate("window.hit") is None


def test_a_redacted_page_has_the_table_and_none_of_the_text(run, show):  # noqa: F811
    page = show(run, redact=True)
    assert column(page, 5)[0] == "100"
    assert text_of(1, 200, 203) not in page.content()
