"""Small selfcheck runs, made by the command."""

import json

from evalray import open_run
from evalray.data import locations
from tests.commands import invoke

EXAMPLE = [json.loads(line) for line in (locations._EXAMPLES / "selfcheck.jsonl").open()]
UNLABELLED = [{key: row[key] for key in ("id", "prompt", "response", "samples")} for row in EXAMPLE]


def selfcheck(data, output, *flags):
    """Under ngram unless the flags name a scorer, since the default one downloads a model."""
    flags = flags if "--scorer" in flags else (*flags, "--scorer", "ngram")
    return invoke(
        *("selfcheck", "-d", data, "-o", output, "--executor", "inline", "--device", "cpu", *flags)
    )


def finished(data, output, *flags):
    result = selfcheck(data, output, *flags)
    assert result.exit_code == 0, result.output
    return open_run(output)


def values(run, group=None):
    group = group or run.manifest.groups[0]
    return {one["name"]: one["value"] for one in run.summary["metrics"] if one["group"] == group}
