"""What the manual shows keeps working.

Its commands and their flags are checked in test_docs.py, and test_extending.py runs its examples.
"""

import ast
import inspect
import re
from pkgutil import resolve_name

import pytest

import evalray
from tests import manual

PROGRAMS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in manual.PAGES
    for number, code in enumerate(manual.blocks(page, "python"))
    if "evalray" in code
]
IN_SENTENCES = sorted(
    {
        name
        for page in manual.PAGES
        for name in re.findall(r"`(evalray(?:[.:]\w+)+)[`(]", manual.prose(page))
    }
    # These name groups of entry points.
    - {"evalray.dimensions", "evalray.probes", "evalray.scorers"}
    # And these, MLflow's tags.
    - {"evalray.fingerprint", "evalray.gates", "evalray.group.memfree_n_6_scrub"}
)
# The manual gives these with their arguments, in a sentence or a table.
CALLS = [
    "evalray.blocklist:build_blocklist(path, documents, tokenizer, n)",
    "evalray.blocklist:add_documents(path, documents)",
    "evalray.blocklist:remove_documents(path, names, texts)",
    "evalray.blocklist:copy_blocklist(source, target)",
    "evalray.blocklist:QuoteIndex.longest_quote(self, text)",
    "evalray.blocklist:QuoteIndex.quotes(self, text, min_words)",
    "evalray.blocklist:NgramFilter.blocked_after(self, prefix, vocabulary_size)",
    "evalray.blocklist:Quote(words, document, start, end)",
    "evalray.metrics:lexical(outputs, truths, mode)",
    "evalray.methods:Message(user, system)",
    "evalray.methods:Method.prepare(self, resources)",
    "evalray.methods:Method.rewrite(self, message)",
    "evalray.methods:Method.adjust(self, logits, rows)",
    "evalray.methods:Method.allows(self, row, token)",
    "evalray.methods:Method.second_prompt(self, protected)",
    "evalray.methods:Method.mix(self, logits, second)",
    "evalray.methods:Method.applies_at(self, similarity)",
    "evalray.methods:Method.identity(self)",
    "evalray.report.tradeoff:find_tradeoff(runs)",
    "evalray:preview(settings)",
]


def imported(tree):
    names = {"evalray": evalray}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("evalray"):
            names |= {one.name: resolve_name(f"{node.module}:{one.name}") for one in node.names}
    return names


def value_of(node, names):
    if isinstance(node, ast.Attribute):
        owner = value_of(node.value, names)
        return owner and getattr(owner, node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None


@pytest.mark.parametrize("code", PROGRAMS)
def test_an_example_imports_and_its_calls_fit(code):
    tree = ast.parse(code)
    names = imported(tree)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if function := value_of(call.func, names):
            keywords = {keyword.arg: None for keyword in call.keywords}
            assert keywords.keys() <= getattr(function, "model_fields", keywords).keys()
            inspect.signature(function).bind(*call.args, **keywords)


@pytest.mark.parametrize("name", IN_SENTENCES)
def test_a_name_in_a_sentence_exists(name):
    assert resolve_name(name)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_takes_its_arguments_by_place_and_by_name(call):
    name, _, listed = call.removesuffix(")").partition("(")
    arguments = {one: one for one in listed.split(", ")}
    assert inspect.signature(resolve_name(name)).bind(*arguments).arguments == arguments
