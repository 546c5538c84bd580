"""What all kinds of plug-in share."""

import json
import sys
from functools import cached_property

import pytest

from evalray.errors import InputError, describe
from evalray.methods import Method, parse_method
from evalray.own_code import load_plugin
from evalray.plugins import check_hooks
from evalray.suites.robustness.dimensions import (
    Dimension,
    DimensionSettings,
    WordDimension,
    find_dimension,
)
from evalray.suites.selfcheck.scorers import SentenceScorer, parse_scorer
from tests.commands import install

MINE = """
from evalray.methods import Method
from evalray.suites.robustness.dimensions import WordDimension
from evalray.suites.selfcheck.scorers import SentenceScorer

class MyMethod(Method):
    size: int = 1
    def allows(self, row, token): ...

class MyScorer(SentenceScorer):
    size: int = 1
    def score(self, passage): ...

class MyDimension(WordDimension):
    size: int = 1
    def candidates(self, word): ...
"""


def parse_dimension(spec):
    return find_dimension(spec, "general", DimensionSettings())


@pytest.mark.parametrize(
    ("kind", "parse", "hook"),
    [
        ("Method", parse_method, "allows"),
        ("Scorer", parse_scorer, "score"),
        ("Dimension", parse_dimension, "candidates"),
    ],
)
def test_every_kind_has_every_spelling(kind, parse, hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_plugins.py").write_text(MINE)
    (tmp_path / "misspelt.py").write_text(MINE.replace(f"def {hook}", f"def {hook[:-1]}"))
    install(monkeypatch, tmp_path, f"[evalray.{kind.lower()}s]\nshort = my_plugins:My{kind}")
    for name in ("short", f"my_plugins:My{kind}", f"my_plugins.py:My{kind}"):
        assert (parse(name).size, parse(f"{name}:size=3").size) == (1, 3)
    del sys.modules["my_plugins"]
    for spec, told in {
        "shotr": "Did you mean 'short'",
        f"my_plugins.py:My{kind}:size=big": "size: Input should be a valid integer",
        f"my_plugins.py:My{kind}:sise=3": "no setting 'sise'. It takes size",
        f"misspelt.py:My{kind}": f"Did you mean '{hook}'",
        "json:JSONDecoder": "is not a class that extends evalray",
    }.items():
        with pytest.raises(InputError, match=told):
            parse(spec)


def test_a_built_in_dimension_takes_only_the_settings_that_it_reads():
    assert parse_dimension("glyph:glyph-source=accent").options.glyph_source == ("accent",)
    with pytest.raises(InputError, match=r"no setting 'senses'\. It takes none"):
        parse_dimension("typo:senses=2")


def extending(parent, *names):
    return type("Mine", (parent,), {"__module__": __name__} | dict.fromkeys(names, lambda _: 0))


@pytest.mark.parametrize(
    ("base", "parent", "typed", "meant"),
    [
        (Method, Method, "adjsut", "adjust"),
        (Method, Method, "mxi", "mix"),
        (Method, Method, "adjust_logits", "adjust"),
        (Method, Method, "allowed", "allows"),
        (Method, Method, "review_reply", "review"),
        (Method, Method, "allow", "allows"),
        (Method, Method, "secondPrompt", "second_prompt"),
        (Method, extending(Method, "adjust"), "adjsut", "adjust"),
        (SentenceScorer, SentenceScorer, "scor", "score"),
        (Dimension, WordDimension, "candidate", "candidates"),
    ],
)
def test_a_misspelt_hook_is_an_error(base, parent, typed, meant):
    with pytest.raises(InputError, match=rf"Mine\.{typed}\(\) .* Did you mean '{meant}'"):
        check_hooks(extending(parent, typed), base)


def test_helpers_are_not_taken_for_misspelt_hooks():
    class Careful(Method):
        def adjust(self, logits, rows):
            return [self.allowed(row) for row in rows if self.mixed]

        def allow(self, row):
            return True

        @staticmethod
        def allowed(row):
            return Careful().allow(row)

        @cached_property
        def mixed(self):
            return True

    assert check_hooks(Careful, Method) is None
    assert check_hooks(extending(Method, "_adjust", "max", "words"), Method) is None
    assert check_hooks(extending(SentenceScorer, "scores_of"), SentenceScorer) is None
    assert check_hooks(extending(SentenceScorer, "score", "scores"), SentenceScorer) is None


@pytest.mark.parametrize("folder", ["mine", "site-packages"])
def test_an_exception_shows_the_innermost_line_of_the_users_code(tmp_path, folder):
    file = tmp_path / folder / "broken.py"
    file.parent.mkdir()
    file.write_text(
        f"import json  # {folder}\n"
        "from evalray.methods import Method\n"
        "class Broken(Method):\n"
        "    def rewrite(self, message):\n"
        "        return json.loads(message)\n"
    )
    with pytest.raises(json.JSONDecodeError) as raised:
        load_plugin(f"{file}:Broken", "--method")().rewrite("")
    assert describe(raised.value).endswith("(char 0) (broken.py, line 5)")
    assert describe(KeyError("harbour")) == "KeyError: 'harbour'"
