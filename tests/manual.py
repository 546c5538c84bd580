"""The code blocks of the README and the pages under docs/."""

import re
import shlex

from tests.conftest import ROOT

README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CELL = re.compile(r"\| `([^`]+)` \|")


def blocks(page, *languages):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind in languages]


def prose(page):
    return BLOCK.sub("", page.read_text())


def shell_lines(page):
    text = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ")
    return [line for line in text.splitlines() if line.strip()]


def commands(page):
    """The arguments of each whole `evalray` command, up to any pipe or redirection.

    Whole commands are those in shell blocks and in the README's table.
    """
    cells = CELL.findall(prose(page)) if page == README else []
    for line in [*shell_lines(page), *cells]:
        if line.startswith("evalray "):
            yield shlex.split(re.split(r" (?:>>|\|) ", line)[0], comments=True)[1:]


def mentions(page):
    """The arguments of each `evalray` command in prose or a table, which may be incomplete."""
    for code in re.findall(r"`([^`]+)`", prose(page)):
        if re.match(r"evalray\s", code):
            yield shlex.split(code)[1:]
