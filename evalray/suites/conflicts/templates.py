"""The prompts' templates, with the placeholders of the paper's code."""

import re
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"<(n|/?inst|question|context|answer|closedbook_answer|icl_demo)>")
_FIXED = {"n": "\n", "inst": "[INST]", "/inst": "[/INST]"}

_ASKED = "Question: <question><n>Answer:"
# After a bare "Answer:" with no demonstration, a small chat model mostly just ends its turn.
_ASKED_OPEN = "Context: <context><n>Question: <question><n>Answer (a few words):"
_WITH_CONTEXT = f"<n><n><icl_demo>{_ASKED_OPEN}"
CLOSED = f"Answer the last question in a few words.<n><n><icl_demo>{_ASKED}"
CLOSED_DEMO = f"{_ASKED} <answer><n><n>"
OPEN = f"Answer with the shortest possible phrase, copied from the context.{_WITH_CONTEXT}"
# For questions whose contexts were found by search, and need not spell the answer alike.
OPEN_WITHOUT_COPYING = f"Use the context to answer in as few words as possible.{_WITH_CONTEXT}"
OPEN_DEMO = f"{_ASKED_OPEN} <answer><n><n>"
_ADDED_LINE = "<n>Unrelated text: <closedbook_answer>"

# For each setting, the placeholders that its template must have, and those that it may.
_RULES = {
    "closed_prompt": ({"question"}, {"icl_demo"}),
    "closed_demo": ({"question", "answer"}, set()),
    "open_prompt": ({"question", "context"}, {"icl_demo"}),
    "open_demo": ({"question", "answer"}, {"context"}),
    "add_prompt": ({"question", "context", "closedbook_answer"}, {"icl_demo"}),
}
SETTINGS = tuple(_RULES)


def placeholders(template: str) -> set[str]:
    return set(_PLACEHOLDER.findall(template)) - _FIXED.keys()


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that a placeholder inside a document stays text."""
    known = {**_FIXED, **values}
    return _PLACEHOLDER.sub(lambda found: known[found[1]], template)


def with_added_line(template: str) -> str:
    return template.replace("<context>", "<context>" + _ADDED_LINE, 1)


def problem_with(setting: str, template: str) -> str | None:
    needed, optional = _RULES[setting]
    used = placeholders(template)
    if missing := needed - used:
        return f"lacks {_listed(missing)}. Give the template's own text, with {_listed(needed)}"
    if extra := used - needed - optional:
        return f"cannot have {_listed(extra)}. It may have {_listed(needed | optional)}"
    return None


def _listed(names: set[str]) -> str:
    return ", ".join(f"<{name}>" for name in sorted(names))
