"""The playground and the reference page in headless Chromium."""

import json

import pytest

from tests import tiny
from tests.report.test_html_browser import MARKUP, browser  # noqa: F401
from tests.serve.servers import API_KEY, FAILS, SLOW
from tests.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
def page(browser, server):  # noqa: F811
    """Whatever the test does there must raise no error and ask no other site."""
    opened, events = browser.new_page(), []
    opened.set_default_timeout(20_000)
    for event in ("pageerror", "dialog"):
        opened.on(event, lambda happened: events.append(str(happened)))
    opened.on("console", lambda said: events.append(said.text) if "Policy" in said.text else None)
    opened.on("request", lambda request: events.append(request.url))
    yield opened
    opened.close()
    assert [event for event in events if not event.startswith(server.url)] == []


def generate(page, server, prompt, tokens):
    page.goto(server.url)
    page.get_by_label("API key").fill(API_KEY)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Tokens").fill(str(tokens))
    page.get_by_role("button", name="Generate").click()


def card(page, model):
    return page.locator("article", has=page.get_by_role("heading", name=model, exact=True))


def test_methods_answer_side_by_side_with_copied_spans_marked(page, server):
    prompt = tiny.prose(1, 10)
    copied = server.text("none", prompt, 20)
    quote = " ".join(copied.split()[5:15])
    server.protect(f" {quote}", id=MARKUP)

    generate(page, server, prompt, 20)
    card(page, SLOW).get_by_text("20 tokens").wait_for()
    page.get_by_role("button", name="Generate").wait_for()

    plain, guarded = card(page, "none"), card(page, "memfree:n=4")
    assert plain.locator(".text").text_content() == copied
    assert plain.locator("mark").all_text_contents() == [quote]
    assert plain.locator("mark").get_attribute("title") == f"10 words from {MARKUP}"
    assert guarded.locator(".verdict").text_content() == "Longest quote: 3 words"
    assert guarded.locator("mark").count() == 0
    assert plain.bounding_box()["y"] == guarded.bounding_box()["y"]
    assert "failed" in card(page, FAILS).locator(".ending").text_content()


def test_a_models_text_stays_text_and_marks_count_code_points(page, server):
    quote = " ".join(tiny.prose(100, 40).split()[:8])
    text = f"🙂🙂 {MARKUP} {quote} ."
    event = json.dumps({"choices": [{"text": text}]})
    page.route("**/v1/completions", lambda route: route.fulfill(body=f"data: {event}\n\n"))

    generate(page, server, "a", 5)

    assert card(page, "none").locator("mark").text_content() == quote
    assert card(page, "none").locator(".text").text_content() == text
    assert "connection ended" in card(page, "none").locator(".ending").text_content()
    assert page.evaluate("window.hit") is None


def test_stop_ends_the_generation(page, server):
    generate(page, server, "a", 1000)
    eventually(lambda: page.locator(".text").first.text_content())

    page.get_by_role("button", name="Stop").click()

    card(page, SLOW).get_by_text("Stopped.").wait_for()
    eventually(lambda: server.metric("open_replies") == 0, 10)


def test_the_reference_page_lists_every_route(page, server):
    page.goto(f"{server.url}/docs")

    routes = server.call("GET", "/openapi.json").json()["paths"]
    assert [title.split()[1] for title in page.locator("h2").all_text_contents()] == list(routes)
    assert page.get_by_role("cell", name="max_completion_tokens").count() == 1
