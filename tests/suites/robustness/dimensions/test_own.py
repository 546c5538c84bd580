"""A user's dimension, and the names that `--dimension` takes."""

import subprocess
import sys

import pytest

from evalray.errors import InputError
from tests.suites.robustness.dimensions.making import make, variants

OWN = """
from evalray.suites.robustness.dimensions import RewriteDimension, WordDimension

class Shout(WordDimension):
    def candidates(self, word):
        return {word.upper(), "two words"}

class Whisper(WordDimension):
    def candidates(self, word):
        return [word.lower()]

class Polite(RewriteDimension):
    def rewrites(self, text):
        return [f"Frankly, {text}"]

class Empty(WordDimension): ...
class Silent(RewriteDimension): ...
"""


@pytest.fixture
def own(tmp_path):
    (path := tmp_path / "own.py").write_text(OWN)
    return path


def test_one_method_makes_a_word_dimension(own):
    shout = make(f"{own}:Shout", "malicious")
    assert (shout.name, shout.setting) == ("Shout", "general")
    made = variants(shout, "a (good) 42 FILM", 0.25, 20)
    assert set(made) == {("A (good) 42 FILM", 0.25, None), ("a (GOOD) 42 FILM", 0.25, None)}
    own.write_text(OWN.replace("upper", "title"))
    assert make(f"{own}:Shout").identity != shout.identity


def test_a_word_dimension_can_take_capitals_away(own):
    [variant] = variants(make(f"{own}:Whisper"), "The FILM is good", 0.5, 1)
    assert (variant.text, variant.degree_reached) == ("the film is good", 0.5)


def test_one_method_makes_a_rewrite_dimension(own, tiny_encoder):
    [variant] = variants(make(f"{own}:Polite", encoder=tiny_encoder), "old harbour", 1.0)
    assert variant.text == "Frankly, old harbour"
    assert variant.degree_reached > 0


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("typos", "Did you mean 'typo'"),
        ("{own}:Shuot", "Did you mean 'Shout'"),
        ("{own}:Empty", r"must define candidates\(\)"),
        ("{own}:Silent", r"must define rewrites\(\)"),
        ("{own}:", "name your own class as module:Class"),
        ("json:loads", "is not a class that extends"),
        ("no_such_module:Class", "cannot import 'no_such_module'"),
    ],
)
def test_a_wrong_name_is_explained(own, spec, message):
    with pytest.raises(InputError, match=message):
        make(spec.format(own=own))


def test_importing_loads_no_heavy_package():
    code = (
        "import sys, evalray.suites.robustness.validity\n"
        "print({'torch', 'spacy', 'textblob', 'lemminflect', 'jellyfish'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
