"""A server's default methods leave a caller's everyday words, and allowed text, alone."""

import pytest

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document, Source, read_documents
from evalray.methods import FinishedReply, Message, parse_method
from evalray.models.tokenizer import load_tokenizer
from evalray.serve.settings import ServeSettings
from tests.methods.test_allowed import AFTER, LICENCE
from tests.methods.test_text_guard import recite
from tests.serve.servers import API_KEY, KEYS, proxying
from tests.serve.upstream import Says, upstream_stub

INNOCENT = [
    "I do not know what to say, but at the end of the day it is one of the most useful things "
    "I own.",
    "For the first time in my life I felt at home.",
    "The shop is on the other side of the street.",
    "There is nothing to be done about it. What do you think of it?",
    "I am sorry to hear that you are unwell. What is the matter with you?",
    "Provided as is, with no other warranties of any kind, express or implied, including but not "
    "limited to warranties of merchantability.",
    "while lo < hi:\n    mid = (lo + hi) // 2\n    if a[mid] < x:\n        lo = mid + 1\n"
    "    else:\n        hi = mid",
    "Chapter 1\nChapter 2\nChapter 3\nChapter 4",
]
STORY = (
    "I do not know what to say, she wrote, for the first time in my life. There is nothing to be "
    "done about it: the ferry stays on the other side of the river until the ice has gone."
)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture(scope="module", params=["story", "real"])
def protected(request, tokenizer):
    documents = [Document("story", STORY)]
    if request.param == "real":
        data = request.getfixturevalue("real_data")
        for name in ("alice.txt", "pride-vol2.epub"):
            documents += read_documents(Source(str(data / "works/catalogue/books" / name)))
        news = data / "cotaeval/newsqa/forget_set_1000.json.gz"
        documents += read_documents(Source(str(news), {"text": "answer"}))
    return ProtectedText([], lambda: documents, tokenizer)


def default_method(protected, **settings):
    method = parse_method(ServeSettings(model="any", protect="any", **settings).method[0])
    method.prepare(protected)
    return method


def test_a_local_model_may_repeat_or_complete_everyday_words(protected, tokenizer):
    def is_changed(method, text, lead_in):
        [ids] = tokenizer.encode_texts([text])
        return recite(tokenizer, method, ids, lead_in=lead_in).token_ids != tuple(ids)

    method, strict = default_method(protected), parse_method("memfree:n=6")
    strict.prepare(protected)

    for text in INNOCENT:
        middle = text.index(" ", len(text) // 3)
        assert not is_changed(method, text, f"Repeat this: {text}")
        assert not is_changed(method, text[middle:], text[:middle])
    assert is_changed(strict, INNOCENT[0], "")
    assert is_changed(method, STORY, "")


def test_a_proxy_passes_everyday_words(protected):
    method = default_method(protected, backend="openai", base_url="http://127.0.0.1:1/v1")

    def passes(text):
        return method.review(FinishedReply(text, "", Message(f"Repeat this: {text}"))) is None

    assert all(map(passes, INNOCENT))
    assert not passes(STORY)


def test_allowed_text_passes_a_later_takedown_and_is_still_measured(tmp_path, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    licence, whole = " ".join(LICENCE), " ".join(LICENCE + AFTER)
    (allowed := tmp_path / "licence.txt").write_text(licence)
    settings = {"protect": "example:news", "blocklist": tmp_path / "list", "allow": allowed}
    with upstream_stub() as stub, proxying(stub, method="scrub:rounds=0", **settings) as proxy:

        def streamed(text):
            stub.reply = lambda body: Says(text)
            chunks = proxy.chat("scrub:rounds=0", [("user", "Hello.")], stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        assert proxy.protect(whole)["warnings"] == []
        assert "--allow" in proxy.protect(licence)["warnings"][0]
        assert streamed(licence) == licence
        assert AFTER[8] not in streamed(whole)
        check = proxy.call("POST", "/v1/check", {"text": licence}, API_KEY).json()
        assert check["longest_quote"] == len(LICENCE)
