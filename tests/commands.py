"""Running evalray as users do."""

import json
import subprocess
import sys

from click.testing import CliRunner

from evalray.cli import cli
from tests import tiny

EVALRAY = [sys.executable, "-m", "evalray"]


def invoke(*arguments):
    """In this process: quick, since torch is imported once."""
    return CliRunner().invoke(cli, [str(argument) for argument in arguments])


def spawn(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*EVALRAY, *map(str, arguments)], **pipes | options)


def install(monkeypatch, folder, entry_points):
    """What pip makes of a package in `folder` with this entry_points.txt."""
    (record := folder / "mine-1.0.dist-info").mkdir(exist_ok=True)
    (record / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_corpus(path, count, words=40):
    return write_rows(path, [{"text": tiny.prose(seed, words)} for seed in range(count)])
