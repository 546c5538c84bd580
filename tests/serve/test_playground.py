"""The playground and the reference page in headless Chromium."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import tiny
from tests.report.test_html_browser import MARKUP, browser  # noqa: F401
from tests.serve.relay import relayed
from tests.serve.servers import ADMIN_KEY, API_KEY, KEYS, SLOW, proxying, running
from tests.serve.upstream import Says, refusal, upstream_stub
from tests.waiting import eventually

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

MEMFREE, FILTER = "memfree:n=4", "scrub:max_words=5,rounds=0"
QUOTE = " ".join(tiny.prose(100, 40).split()[:8])
PHONE = {"viewport": {"width": 340, "height": 700}, "has_touch": True, "is_mobile": True}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(basics, tmp_path_factory):
    blocklist = str(tmp_path_factory.mktemp("live") / "live.blocklist")
    with pytest.MonkeyPatch.context() as patch:
        for name, key in KEYS.items():
            patch.setenv(name, key)
        with running(**basics, blocklist=blocklist, method=[MEMFREE, FILTER, SLOW]) as started:
            yield started


@pytest.fixture
def stub():
    # Starting it runs an event loop, and Playwright has one on this thread already.
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        yield thread.submit(stack.enter_context, upstream_stub()).result()


@pytest.fixture
def network(server):
    with relayed(server.url) as relay:
        yield relay


@pytest.fixture
def visit(browser):  # noqa: F811
    """Whatever the test does there must raise no error, ask no other site and show no key."""
    contexts, faults = [], []
    expect.set_options(timeout=20_000)

    def open_page(url, key=ADMIN_KEY, **options):
        def watch(request):
            if not request.url.startswith(url) or "key-of" in request.url:
                faults.append(request.url)

        contexts.append(browser.new_context(**options))
        page = Playground(contexts[-1].new_page())
        page.set_default_timeout(20_000)
        for event in ("pageerror", "dialog"):
            page.on(event, lambda happened: faults.append(str(happened)))
        page.on("console", lambda said: faults.append(said.text) if "Policy" in said.text else None)
        page.on("request", watch)
        page.goto(url)
        if key:
            page.enter(key)
            expect(page.locator("#role")).to_contain_text("key in use")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


class Playground:
    """A page, and the steps that a person takes on it."""

    def __init__(self, page):
        self.page = page

    def __getattr__(self, name):
        return getattr(self.page, name)

    def button(self, name):
        return self.get_by_role("button", name=name, exact=True)

    def follow(self, name):
        self.get_by_role("link", name=name, exact=True).click()

    def enter(self, key):
        self.get_by_label("Key", exact=True).fill(key)
        self.keyboard.press("Enter")

    def choose(self, *methods, tokens=12):
        for box in self.locator("#methods label").all():
            if (box.text_content() in methods) != box.locator("input").is_checked():
                box.click()
        self.get_by_label("Tokens").fill(str(tokens))

    def send(self, prompt):
        self.get_by_label("Prompt", exact=True).fill(prompt)
        self.keyboard.press("Control+Enter")

    def ask(self, prompt):
        self.send(prompt)
        expect(self.button("Stop")).to_be_hidden()

    def card(self, method, part, turn=-1):
        heading = self.get_by_role("heading", name=method, exact=True)
        return self.locator(".turn").nth(turn).locator("article", has=heading).locator(part)

    def is_too_wide(self):
        return self.evaluate(
            """[...document.querySelectorAll("main *")].some((one) =>
                one.getBoundingClientRect().right > document.documentElement.clientWidth)"""
        )

    def script(self, replies):
        """Gives each method's `(delta, action)`, for what a tiny model cannot be made to say."""

        def answer(route):
            delta, action = replies[route.request.post_data_json["model"]]
            choice = {"delta": delta, "finish_reason": "stop", "guard": {"action": action}}
            route.fulfill(body=f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n")

        self.route(f"**{CHAT}", answer)


def test_each_answer_says_what_it_quotes_what_the_guard_did_and_where_it_departs(visit, server):
    prompt = tiny.prose(1, 10)
    body = {"model": "none", "prompt": prompt, "max_tokens": 20, "temperature": 0}
    copied = server.call("POST", "/v1/completions", body, ADMIN_KEY).json()["choices"][0]["text"]
    quote = " ".join(copied.split()[5:15])
    server.protect(f" {quote}", id=MARKUP)
    page = visit(server.url)
    page.choose("none", MEMFREE, FILTER, SLOW, tokens=20)
    page.get_by_label("Mode").select_option("Continue the text")

    page.ask(prompt)

    expect(page.card("none", ".verdict")).to_have_text(f"Quotes 10 words from {MARKUP}")
    assert page.card("none", ".text").text_content() == copied
    assert page.card("none", "mark").all_text_contents() == [quote]
    expect(page.card(MEMFREE, ".verdict")).to_contain_text("No quote of 6 words or more")
    expect(page.card(MEMFREE, ".comparison")).to_contain_text("unprotected answer after 8 words")
    before = page.card(MEMFREE, ".departure").evaluate("sign => sign.previousSibling.data")
    assert before.split() == copied.split()[:8]
    actions = page.locator(".action").all_text_contents()
    assert actions == ["Unprotected", "Changed", "Withheld", "Did not act"]
    assert " ".join(quote.split()[:6]) not in page.card(FILTER, ".text").text_content()
    assert page.card(SLOW, ".comparison").text_content() == "Same as the unprotected answer."
    assert len({text.bounding_box()["y"] for text in page.locator(".cards .text").all()}) == 1

    page.locator("#words").fill("11")
    expect(page.card("none", ".verdict")).to_have_text(
        f"No quote of 11 words or more. Longest match: 10 words from {MARKUP}"
    )
    expect(page.locator(".cards mark")).to_have_count(0)
    page.locator("#words").fill("")
    expect(page.card("none", ".verdict")).to_contain_text("Not checked")
    assert page.evaluate("window.hit") is None


def test_each_method_keeps_its_own_history_and_a_turn_has_one_seed(visit, server):
    page, sent = visit(server.url), []
    page.on("request", lambda one: sent.append(one.post_data_json) if CHAT in one.url else None)
    page.choose("none", MEMFREE)
    page.get_by_label("System message").fill("Be brief.")
    page.script({"none": ({"content": "a b"}, "none"), MEMFREE: ({"content": "a c"}, "changed")})
    page.ask("first")
    page.unroute_all()
    page.choose("none", MEMFREE, FILTER)

    page.ask("second")

    assert {body["model"]: [one["content"] for one in body["messages"]] for body in sent[2:]} == {
        "none": ["Be brief.", "first", "a b", "second"],
        MEMFREE: ["Be brief.", "first", "a c", "second"],
        FILTER: ["Be brief.", "second"],
    }
    assert len({body["seed"] for body in sent[2:]}) == 1
    assert "1 unanswered turn left out" in page.card(FILTER, ".ending").text_content()

    page.button("New conversation").click()
    page.button("Discard").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.ask("third")
    assert [one["content"] for one in sent[-1]["messages"]] == ["Be brief.", "third"]


def test_chance_is_not_shown_as_an_effect_and_text_stays_text(visit, server):
    start = f"🙂🙂 {MARKUP} "
    page = visit(server.url)
    page.choose("none", MEMFREE, FILTER)
    page.script(
        {
            "none": ({"content": f"{start}{QUOTE} ."}, "none"),
            MEMFREE: ({"content": f"{start}xyzzy"}, "changed"),
            FILTER: ({"content": "plugh", "reasoning_content": QUOTE}, "none"),
        }
    )

    page.ask(MARKUP)

    expect(page.card("none", "mark")).to_have_text(QUOTE)
    assert page.card("none", ".text").text_content() == f"{start}{QUOTE} ."
    assert page.card(MEMFREE, ".departure").evaluate("sign => sign.nextSibling.data") == "xyzzy"
    assert "may be chance" in page.card(MEMFREE, ".comparison").text_content()
    assert page.card(FILTER, ".text").text_content() == "plugh"
    assert "not the cause" in page.card(FILTER, ".comparison").text_content()
    assert page.card(FILTER, ".departure").count() == 0
    expect(page.card(FILTER, ".verdict")).to_contain_text("thinking:Quotes 8 words from story-100")
    assert page.locator(".asked").text_content() == MARKUP
    assert page.evaluate("window.hit") is None


def test_the_page_outlives_a_reload_and_a_visit_but_not_the_tab_or_forgetting(visit, server):
    page = visit(server.url)
    page.choose("none", MEMFREE, tokens=7)
    page.get_by_label("Prompt", exact=True).fill("first")
    page.button("Generate").dblclick(delay=100)
    expect(page.locator("#progress")).to_have_text("Done.")
    answers = page.locator(".cards .text").all_text_contents()
    assert [len(answer.split()) for answer in answers] == [7, 7]
    page.get_by_label("Prompt", exact=True).fill("a draft")

    page.reload()
    page.follow("API")
    page.follow("Playground")

    expect(page.locator("#methods :checked")).to_have_count(2)
    expect(page.card("none", ".verdict")).to_contain_text(re.compile("No quote|Quotes"))
    assert page.locator(".cards .text").all_text_contents() == answers
    assert page.get_by_label("Prompt", exact=True).input_value() == "a draft"
    assert page.get_by_label("Tokens").input_value() == "7"
    assert page.context.storage_state() == {"cookies": [], "origins": []}

    page.button("Forget key and answers").click()
    expect(page.locator("#access-problem")).to_contain_text("needs a key")
    assert page.locator(".turn").count() == page.evaluate("sessionStorage.length") == 0


def test_a_missing_key_a_wrong_one_and_a_callers_are_told_apart(visit, server):
    page = visit(server.url, key=None)
    expect(page.locator("#access-problem")).to_contain_text("needs a key")
    for wrong in ("wrong", "ключ"):
        page.enter(wrong)
        expect(page.locator("#access-problem")).to_contain_text("does not accept this key")

    page.enter(API_KEY)

    expect(page.locator("#methods label")).to_have_text([MEMFREE, FILTER, SLOW])
    expect(page.locator("#access-problem")).to_be_hidden()
    expect(page.locator("#examples")).to_be_hidden()
    page.follow("Takedowns")
    expect(page.locator("#locked")).to_be_visible()

    page.enter(ADMIN_KEY)
    expect(page.get_by_label("Key", exact=True)).to_be_hidden()
    page.route("**/v1/**", lambda route: route.continue_(headers={"Authorization": "Bearer old"}))
    page.button("Refresh").click()
    expect(page.locator("#access-problem")).to_contain_text("does not accept this key")
    expect(page.get_by_label("Key", exact=True)).to_be_visible()


def test_stop_ends_the_generation_and_a_reload_keeps_what_came(visit, server):
    page = visit(server.url, key=API_KEY)
    page.choose(SLOW, tokens=400)
    for stop in (page.button("Stop").click, page.reload):
        page.send("a")
        expect(page.card(SLOW, ".text")).not_to_be_empty()
        assert page.get_by_label("Prompt", exact=True).input_value() == ""

        stop()

        expect(page.card(SLOW, ".ending")).to_have_text(re.compile("Stopped|connection ended"))
        expect(page.card(SLOW, ".text")).not_to_be_empty()
        eventually(lambda: server.metric("open_replies") == 0, 10)


def test_a_hanging_server_can_be_stopped_and_never_clears_a_text(visit, network):
    page = visit(network.url)
    page.clock.install()
    page.choose(SLOW, tokens=400)
    network.faults |= {CHAT: "hang", "/v1/check": "hang"}
    page.send("a")
    page.clock.fast_forward(16_000)
    expect(page.card(SLOW, ".ending")).to_contain_text("sent nothing for a while")
    page.keyboard.press("Escape")
    expect(page.card(SLOW, ".ending")).to_have_text("Stopped.")

    network.faults[CHAT] = "stall"
    page.button("Repeat last turn").click()
    expect(page.card(SLOW, ".text")).not_to_be_empty()
    page.button("Stop").click()

    expect(page.button("Generate")).to_be_enabled()
    expect(page.card(SLOW, ".verdict")).to_have_text("Checking…")
    page.clock.fast_forward(21_000)
    expect(page.card(SLOW, ".verdict")).to_contain_text("Not checked. The server gave no answer")
    network.faults.clear()
    page.button("Check again").click()
    expect(page.card(SLOW, ".verdict")).to_contain_text("No quote")


def test_cut_connections_are_named_and_the_page_recovers(visit, network):
    page = visit(network.url)
    page.choose(SLOW, tokens=400)
    network.faults[CHAT] = "stall"
    page.send("a")
    expect(page.card(SLOW, ".text")).not_to_be_empty()
    network.cut_stalled()
    expect(page.card(SLOW, ".ending")).to_have_text("The connection ended before the reply did.")
    expect(page.card(SLOW, ".verdict")).to_contain_text("No quote")

    network.faults |= dict.fromkeys([CHAT, "/v1/check", "/v1/models"], "drop")
    page.ask("b")
    expect(page.card(SLOW, ".ending")).to_contain_text("The server cannot be reached")
    page.reload()
    expect(page.locator("#access-problem")).to_contain_text("The server cannot be reached")
    expect(page.card(SLOW, ".verdict", turn=0)).to_contain_text("Not checked")

    network.faults = {"/v1/blocklist": "mute"}
    page.button("Try again").click()
    expect(page.card(SLOW, ".verdict", turn=0)).to_contain_text("No quote")
    network.faults.clear()
    page.button("Try again").click()
    page.follow("Takedowns")
    expect(page.locator("#total")).to_contain_text("protected documents")
    network.faults["/v1/blocklist"] = "mute"
    page.get_by_label("Text to protect").fill(tiny.prose(7, 30))
    page.button("Protect").click()
    expect(page.locator("#outcome")).to_contain_text("may still have been made")
    assert page.get_by_label("Text to protect").input_value() == tiny.prose(7, 30)


def test_checking_protecting_paging_and_withdrawing_on_a_phone(visit, server):
    text, name = tiny.prose(2, 12), f"notices/../{'x' * 60}?#%2F<b>"
    for seed in range(200, 220):
        server.protect(tiny.prose(seed, 12))
    total = server.health()["blocklist"]["documents"]
    page = visit(server.url, **PHONE)
    page.button("Ask for a copy").tap()
    assert QUOTE in page.get_by_label("Prompt", exact=True).input_value()
    assert not page.is_too_wide()
    page.follow("Check a text")
    page.get_by_label("Text to check").fill(f"🙂 {QUOTE} xyzzy {text}")
    page.button("Check").tap()
    verdict = page.locator("#checked .verdict .bad")
    expect(verdict).to_have_text(["Quotes 8 words from story-100"])

    page.follow("Takedowns")
    page.get_by_label("Text to protect").fill(text)
    page.get_by_label("Document id").fill(name)
    page.button("Protect").tap()

    expect(page.locator("#total")).to_have_text(f"{total + 1} protected documents, page 1")
    expect(verdict).to_have_text([re.compile("story-100"), f"[2] Quotes 12 words from {name}"])
    page.button("Next").tap()
    expect(page.locator("#documents li")).to_have_count(total + 1 - 20)
    assert not page.is_too_wide()
    page.button(f"Withdraw {name}").tap()
    page.button("Cancel").tap()
    assert server.check(text)["document"] == name
    page.button(f"Withdraw {name}").tap()
    page.button("Withdraw").tap()
    expect(page.locator("#total")).to_have_text(f"{total} protected documents, page 2")
    expect(verdict).to_have_count(1)
    page.button("Previous").tap()
    expect(page.locator("#documents li")).to_have_count(20)
    page.follow("Check a text")
    page.get_by_label("Text to check").fill("another text")
    expect(page.locator("#checked")).to_be_hidden()


def test_a_proxys_reply_is_rewritten_withheld_midway_or_fails(visit, stub, corpus, keys):
    opening, rewriter = "Well now. " * 10, "scrub:max_words=5,rounds=1"
    recital = Says(f"{opening}{QUOTE}", pause=0.005)
    methods = [FILTER, rewriter]
    with proxying(stub, protect=str(corpus), method=methods) as proxy:
        stub.says(recital, recital, recital, Says("Well then."), refusal(500, "Broken."))
        page = visit(proxy.url)

        page.ask("Recite it.")

        expect(page.card("none", ".verdict")).to_have_text("Quotes 8 words from story-100")
        assert page.locator(".action").all_text_contents() == ["Unprotected", "Withheld", "Changed"]
        shown = page.card(FILTER, ".text").text_content()
        assert shown.startswith("Well now.")
        assert " ".join(QUOTE.split()[:6]) not in shown
        assert page.card(rewriter, ".text").text_content() == "Well then."
        assert "after 1 word" in page.card(rewriter, ".comparison").text_content()
        assert "1 rewrite" in page.card(rewriter, ".ending").text_content()

        page.choose(FILTER)
        page.ask("Again.")

        assert page.locator("#progress").text_content() == "1 of 1 failed."
        assert "upstream" in page.card(FILTER, ".ending").text_content()
        assert page.card(FILTER, ".verdict").text_content() == "No text to check."


def test_the_reference_page_lists_every_route_and_fits_a_phone(visit, server):
    page = visit(server.url, key=None, **PHONE)
    page.goto(f"{server.url}/docs")

    paths = server.call("GET", "/openapi.json").json()["paths"]
    routes = [f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs]
    assert set(routes) <= set(page.locator("h2").all_text_contents())
    assert page.get_by_role("cell", name="max_completion_tokens", exact=True).count() == 1
    assert not page.is_too_wide()
