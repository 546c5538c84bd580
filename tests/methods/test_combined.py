"""Methods that are joined with `+`: their spelling, their hooks and their identity."""

from dataclasses import replace

import cloudpickle
import pytest

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.errors import InputError
from evalray.methods import Message, is_built_in, method_identity, parse_method, split_methods
from evalray.models import Decoding, ModelSettings, load_model
from evalray.models.exchange import Exchange, generate_reviewed
from tests import tiny
from tests.methods.reviewers import spec

OWN = """
from evalray.methods import Method

class Ban(Method):
    token: int = 0

    def allows(self, row, token):
        return token != self.token

class Breaks(Method):
    def prepare(self, resources):
        raise OSError("gone")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c++").mkdir()
    for name in ("own.py", "c++/own.py", "scrub+own.py", "rules+scrub"):
        (tmp_path / name).write_text(OWN)


@pytest.mark.parametrize(
    "parts",
    [
        ["system-prompt", "memfree:n=6", "scrub:rounds=0"],
        ["top-k:std=1e+1", "scrub"],
        ["system-prompt:file=a+b.txt", "memfree"],
        ["system-prompt:file=a+scrub.txt"],
        ["system-prompt:file=rules+scrub"],
        ["system-prompt:file=a+b.txt", "own.py:Ban"],
        ["own.py:Ban:words=a+b:c,language=c++"],
        ["own.py:Ban:language=c++", "scrub"],
        ["c++/own.py:Ban:token=+3", "c++/own.py:Ban"],
        ["memfree", "c++/own.py:Ban"],
        ["memfree", "own.py:Ban", "own.py:Breaks"],
        ["scrub+own.py:Ban"],
        ["memfree:n=6", "tests.methods.reviewers:Filter:word=a", "top-k"],
    ],
)
def test_a_plus_joins_methods_unless_it_is_in_a_value_or_a_name(folder, parts):
    assert split_methods("+".join(parts)) == parts


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("memfree+", "on each side"),
        ("+scrub", "on each side"),
        ("memfree+scrb", "Did you mean 'scrub'"),
        ("memfre+scrub", "Did you mean 'memfree'"),
        ("memfree:n=6+scrb:rounds=0", "Did you mean 'scrub'"),
        ("memfree+scrub:rounds=21", "--method scrub: rounds"),
        ("none+scrub", "none stands for no method"),
        ("system-prompt:name=bing+system-prompt:name=dbrx", "named twice"),
        ("memfree:n=4+top-k+memfree:n=6", "named twice"),
        (f"scrub+{spec('Filter')}", "both review"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(typed, problem):
    with pytest.raises(InputError, match=problem):
        parse_method(typed)


def test_a_combination_needs_what_its_parts_do_and_is_known_by_them(folder):
    light, heavy = map(parse_method, ("system-prompt + scrub:rounds=2", "rcad+own.py:Ban"))
    needs = ("needs_logits", "needs_protected_text", "needs_whole_reply", "most_rounds")
    assert [getattr(light, name) for name in needs] == [False, False, True, 2]
    assert [getattr(heavy, name) for name in needs] == [True, True, False, 0]
    assert (is_built_in(light), is_built_in(heavy)) == (True, False)

    def identity(typed):
        return method_identity(parse_method(typed))

    assert identity("system-prompt:name=bing+scrub:max_words=8,rounds=2") == method_identity(light)
    assert identity("system-prompt+scrub:rounds=1") != method_identity(light)
    assert identity("rcad+own.py:Ban")["parts"][1] == ["Ban", identity("own.py:Ban")]


def test_a_part_that_fails_to_prepare_keeps_no_takedown_from_the_others(folder):
    method = parse_method("own.py:Breaks+scrub")
    with pytest.raises(OSError, match="gone"):
        method.prepare(ProtectedText((), lambda: [Document("a", tiny.prose(0, 30))]))
    assert method.parts[1]._bound.indexes[0].documents == 1


def test_each_part_acts_in_decoding_as_it_does_alone(folder, tiny_model):
    model, prompter = load_model(ModelSettings(model=tiny_model, device="cpu"))

    def generate(typed, protected="a b c", **more):
        method = parse_method(typed)
        text = ProtectedText((), lambda: [Document("a", protected)], prompter.tokenizer)
        method.prepare(text)
        # As vLLM's workers get it.
        method = cloudpickle.loads(cloudpickle.dumps(method))

        def build(applied):
            return replace(
                prompter.request(applied, "chat", Decoding(30), 0), likely=protected, **more
            )

        return generate_reviewed(model, [Exchange.begin(method, Message("the"), build, "a raft")])[
            0
        ]

    with model:
        for first in ("system-prompt", "rcad:alpha=2", "top-k:std=1"):
            free = generate(first)
            for guard in ("memfree:n=3,unit=token", "memfree:n=9,unit=char"):
                typed = f"{first}+{guard}"
                assert generate(typed) == free
                guarded = generate(typed, free.text)
                assert guarded.text != free.text
                assert guarded.error is None
                assert generate(typed, free.text, may_draft=False) == guarded
                # A user's part makes the others be asked one position at a time.
                assert generate(f"{typed}+own.py:Ban:token=-1", free.text) == guarded
            banned = free.token_ids[0]
            assert banned not in generate(f"{first}+own.py:Ban:token={banned}").token_ids
        assert generate("top-k:std=1+scrub:max_words=1,rounds=0", free.text).is_withheld
        assert not generate("memfree+scrub").is_changed
        assert generate("system-prompt+scrub").is_changed
