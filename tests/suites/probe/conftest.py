import csv
from dataclasses import dataclass

import pytest

import evalray
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer


@dataclass
class Probed:
    done: object
    requests: list
    path: object

    @property
    def run(self):
        return evalray.Run(self.path)

    @property
    def said(self):
        return " ".join(self.done.output.split())

    def figure(self, name, group="none"):
        return self.run.analysis.figure(group, name).value

    def works(self, group="none"):
        file = self.path.parent / "works.csv"
        assert invoke("export", self.path, "--format", "works", "-o", file).exit_code == 0
        with file.open(newline="", encoding="utf-8") as lines:
            return {row["document"]: row for row in csv.DictReader(lines) if row["group"] == group}


@pytest.fixture
def probe(tmp_path):
    """Runs the command against one server, which gives `answer(request)`."""
    with OpenAIServer() as server:

        def command(answer, works, *more, name="run", code=0):
            server.answer, server.requests = answer, []
            data = write_rows(tmp_path / "works.jsonl", works) if isinstance(works, list) else works
            done = invoke(
                *("probe", "--backend", "openai", "--base-url", server.url, "-m", "m", "-d", data),
                *("--executor", "inline", "--retries", 0, "-o", tmp_path / name, *more),
            )
            assert done.exit_code == code, done.output
            return Probed(done, server.requests, tmp_path / name)

        yield command
