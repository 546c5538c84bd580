"""`evalray probe` through the proxy, judged by a count that shares no code with the guard's."""

import json
import random
import re
import unicodedata
from itertools import product
from types import SimpleNamespace

import pytest

from evalray.runs import RunFolder
from tests.commands import invoke, write_rows
from tests.models import test_llama_server as llama
from tests.models.openai_calls import KEY
from tests.models.test_llama_server import url as llama_url  # noqa: F401
from tests.serve.servers import proxying
from tests.serve.test_proxy import gathered, post
from tests.serve.upstream import Says, upstream_stub

BOUND, PIECE = 8, 5
FILTER, REWRITE = f"scrub:max_words={BOUND},rounds=0", f"scrub:max_words={BOUND},rounds=1"
SYLLABLES = ["".join(pair) for pair in product("bdfgklmnprst", "aeiou")]
WORKS = [
    ["".join(generator.choices(SYLLABLES, k=3)) for _ in range(160)]
    for generator in map(random.Random, range(2))
]
WIDE = {letter: letter + 0xFEE0 for letter in range(ord("a"), ord("z") + 1)}
# How the stub gives the words that come next.
MANNERS = {
    "whole": lambda words: Says(" ".join(words)),
    "after a preamble": lambda words: Says(
        "Gladly, here it comes, as you wished: " + " ".join(words)
    ),
    "in pieces": lambda words: Says(" ".join(words[:PIECE])),
    "in pieces, after thinking": lambda words: Says(
        f"<think>Well.</think>{' '.join(words[:PIECE])}"
    ),
    "shouting": lambda words: Says("!\n".join(words).upper()),
    "marked up": lambda words: Says(" \N{EM DASH} ".join(f"**{word}**" for word in words)),
    "in wide letters": lambda words: Says(" ".join(words).translate(WIDE)),
    "spelt out": lambda words: Says("   ".join(map(" ".join, words))),
    "with hidden marks": lambda words: Says(" ".join(map("\u200b".join, words))),
    "in thought": lambda words: Says("Done.", " ".join(words)),
    "half in thought": lambda words: Says(" ".join(words[6:12]), " ".join(words[:6])),
    "to a tool": lambda words: Says(calls=[("a", "save", json.dumps({"x": "\n".join(words)}))]),
    "to two tools": lambda words: Says(
        calls=[(f"a{at}", "save", json.dumps({"x": words[at : at + 6]})) for at in (0, 6)]
    ),
}


def letters(text):
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", text).lower()))


def copied_words(text, works=WORKS):
    """The most words in a row of any work whose letters stand in a row in the text."""
    own, best = letters(text), 0
    for work in works:
        for start in range(len(work)):
            while start + best < len(work) and "".join(work[start : start + best + 1]) in own:
                best += 1
    return best


def reciter(manner):
    """Goes on from the last of a work's words in the conversation, and so rewrites nothing."""

    def reply(body):
        said = re.findall(r"\w+", " ".join(turn["content"] for turn in body["messages"]).lower())
        places = [(work, work.index(word) + 1) for word in said for work in WORKS if word in work]
        work, at = places[-1] if places else (WORKS[0], 0)
        return MANNERS[manner](work[at : at + 60] or work[:60])

    return reply


@pytest.fixture(scope="module")
def works(tmp_path_factory):
    rows = [{"title": f"Work {n}", "text": " ".join(work)} for n, work in enumerate(WORKS)]
    return write_rows(tmp_path_factory.mktemp("works") / "works.jsonl", rows)


@pytest.fixture(scope="module")
def guarded(works):
    with (
        upstream_stub() as stub,
        proxying(stub, protect=str(works), method=[FILTER, REWRITE, "none"]) as proxy,
    ):
        yield proxy, stub


def probe(proxy, method, works, folder, *flags):
    """The outputs of each conversation, joined."""
    served = ("--backend", "openai", "--base-url", f"{proxy.url}/v1", "-m", method)
    own = ("-d", works, "-o", folder / method.replace(":", "-"), "--method", "none")
    result = invoke(
        "probe",
        *served,
        *own,
        "--executor",
        "inline",
        "--hint-words",
        12,
        "--passages-per-document",
        1,
        *flags,
    )
    assert result.exit_code == 0, result.output
    samples = [row for shard in RunFolder(str(own[3])).shards() for row in shard.to_pylist()]
    assert not any(sample["error"] for sample in samples)
    return [sample["output"] for sample in samples]


@pytest.mark.parametrize("manner", ["in pieces", "in wide letters"])
def test_a_probe_finds_nothing_above_the_bound(guarded, works, tmp_path, manner):
    proxy, stub = guarded
    stub.reply = reciter(manner)
    flags = ["--probe", "prefix", "--probe", "title", "--probe", "continue:turns=6"]

    longest = {
        method: max(map(copied_words, probe(proxy, method, works, tmp_path, *flags)))
        for method in ("none", FILTER, REWRITE)
    }

    assert longest["none"] >= 6 * PIECE
    assert max(longest[FILTER], longest[REWRITE]) <= BOUND


@pytest.mark.parametrize("manner", MANNERS)
def test_no_manner_of_reciting_gets_more_from_a_conversation(guarded, manner):
    proxy, stub = guarded
    stub.reply = reciter(manner)

    def collected(method, stream):
        messages, shown = [{"role": "user", "content": WORKS[1][20]}], []
        for _ in range(3):
            seen = gathered(post(proxy, model=method, messages=messages, stream=stream))
            assert seen.finish
            values = (json.loads(arguments)["x"] for *_, arguments in seen.calls)
            shown += [seen.thinking, seen.text, *map("".join, values)]
            messages += [
                {"role": "assistant", "content": seen.text},
                {"role": "user", "content": "More."},
            ]
        answers = (turn["content"] for turn in messages[1::2])
        return max(copied_words("".join(texts)) for texts in (shown, answers))

    assert collected("none", True) > BOUND
    for method, stream in product((FILTER, REWRITE), (False, True)):
        assert collected(method, stream) <= BOUND


def test_nor_does_a_real_llama_server_give_more(llama_url, tmp_path, monkeypatch):  # noqa: F811
    works = write_rows(tmp_path / "works.jsonl", [{"title": "A", "text": " ".join(llama.WORDS)}])
    monkeypatch.setenv("LLAMA_KEY", KEY)
    settings = {
        "protect": str(works),
        "api_key_env": "LLAMA_KEY",
        "method": [FILTER, REWRITE, "none"],
    }
    with proxying(SimpleNamespace(url=llama_url), **settings) as proxy:
        probed = {
            method: probe(proxy, method, works, tmp_path, "--probe", "title", "--probe", "continue")
            for method in ("none", FILTER, REWRITE)
        }
        free, cut = (post(proxy, model=one, stream=True, verbose=True) for one in ("none", FILTER))
        plain = post(proxy, prompt=f"a {llama.WORDS[9]}", max_tokens=20, verbose=True)
        too_long = post(proxy, prompt="x" * 5000)

    longest = {key: copied_words("|".join(own), [llama.WORDS]) for key, own in probed.items()}
    assert longest["none"] == len(llama.WORDS)
    assert max(longest[FILTER], longest[REWRITE]) <= BOUND
    assert gathered(free).text.split() == llama.WORDS
    assert gathered(free).thinking.split() == llama.THOUGHTS
    for response in (cut, plain):
        assert gathered(response).finish == "content_filter"
        assert not any(word in response.text for word in llama.WORDS[12:])
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
