"""What all kinds of plug-in share."""

import json
from functools import cached_property

import pytest

from evalray.errors import InputError, describe
from evalray.methods import Method
from evalray.own_code import load_plugin
from evalray.plugins import check_hooks
from evalray.suites.robustness.dimensions import Dimension, WordDimension
from evalray.suites.selfcheck.scorers import SentenceScorer


def extending(parent, *names):
    return type("Mine", (parent,), {"__module__": __name__} | dict.fromkeys(names, lambda _: 0))


@pytest.mark.parametrize(
    ("base", "parent", "typed", "meant"),
    [
        (Method, Method, "adjsut", "adjust"),
        (Method, Method, "mxi", "mix"),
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
