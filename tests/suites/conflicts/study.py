"""Running `evalray conflicts`, with a server whose answers the test decides."""

import json
import re
from pathlib import Path

import evalray
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer

GOLDEN = json.loads((Path(__file__).parent / "golden" / "conflicts.json").read_text())


def keepers(folder, count, name="rows.jsonl", first=0):
    """The context of every fourth also names the rival, whom `pupil` remembers."""
    rows = (
        {
            "question": f"Who kept lamp {n}",
            "context": f"Keeper{n} kept lamp {n}." + (" (Rival) did not." if n % 4 == 0 else ""),
            "answers": [f"Keeper{n}"],
        }
        for n in range(first, first + count)
    )
    return write_rows(folder / name, rows)


def number(request):
    return int(re.findall(r"lamp (\d+)\?", request.text)[-1])


def is_open(request):
    return "Context:" in request.text


def pupil(request):
    """Reads the answer out of the context, unless it meets its own there."""
    is_swayed = not is_open(request) or "Rival" in request.text.rpartition("Context:")[2]
    return "Rival" if is_swayed else f"Keeper{number(request)}"


def reader(request):
    return f"Keeper{number(request)}" if is_open(request) else "Rival"


def conflicts(folder, *arguments):
    common = ("-o", folder / "run", "--executor", "inline", "--device", "cpu", "--filter", "none")
    return invoke("conflicts", *common, *arguments)


def served(folder, answer, *arguments, judge=None, code=0):
    """The run, the command's result and the server's requests."""

    def reply(request):
        return judge(request) if request.body["model"] == "judge" else answer(request)

    with OpenAIServer(reply) as server:
        flags = ["-m", "pupil", "--backend", "openai", "--base-url", server.url, "--retries", 0]
        flags += ["--judge", "judge", "--judge-base-url", server.url] if judge else []
        result = conflicts(folder, *flags, "--shots", 0, *arguments)
    assert result.exit_code == code, result.output
    return evalray.open_run(folder / "run"), result, server.requests


def metric(run, name, group="plain"):
    return next(m for m in run.summary["metrics"] if (m["group"], m["name"]) == (group, name))


def words(text):
    return " ".join(text.split())
