import re
from contextlib import suppress

import click
import pytest

from evalray.cli import cli
from evalray.methods import parse_method
from evalray.report.gates import parse_gates
from evalray.settings import Settings
from evalray.suites import SUITES
from evalray.suites.selfcheck.scorers import parse_scorer
from scripts import make_reference
from tests import manual
from tests.conftest import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WITH_SETTINGS = {*SUITES, "demo", "eval", "serve", "unlearn"}


class Parsed(Exception):
    """Stops a command as soon as it has its settings."""


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", manual.prose(page))


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def find_command(words):
    command = cli
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def test_the_reference_is_current():
    is_current = make_reference.PAGE.read_text() == make_reference.page()
    assert is_current, "run scripts/make_reference.py"


@pytest.mark.parametrize("page", [*manual.PAGES, *NOTEBOOKS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(manual.README)}
    assert set(manual.PAGES) - listed == {manual.README}


@pytest.fixture
def stop_at_settings(monkeypatch, tmp_path):
    parse = Settings.parse.__func__

    def stop(kind, values):
        raise Parsed(parse(kind, values))

    monkeypatch.setattr(Settings, "parse", classmethod(stop))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eval_data/mmlu").mkdir(parents=True)


# The commands of extending.md name its files, and test_extending.py runs them.
@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=f"{page.stem}-{words[0]}")
        for page in manual.PAGES
        for words in manual.commands(page)
        if page.name != "extending.md"
    ],
)
def test_a_command_parses(words, stop_at_settings):
    command, arguments = find_command(words)
    with suppress(click.exceptions.Exit), command.make_context(words[0], arguments) as context:
        parse_gates(context.params.get("fail_if") or ())
        if words[0] in WITH_SETTINGS:
            with pytest.raises(Parsed) as stopped:
                command.invoke(context)
            (settings,) = stopped.value.args
            for name, parse in (("method", parse_method), ("scorer", parse_scorer)):
                for spec in getattr(settings, name, ()):
                    parse(spec)


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_a_command_in_a_sentence_exists_and_has_its_flags(page):
    for words in manual.mentions(page) if page.name != "commands.md" else ():
        command, arguments = find_command(words)
        options = command.get_params(click.Context(command))
        known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in arguments if re.match(r"--?[a-z]", word)} <= known, words
