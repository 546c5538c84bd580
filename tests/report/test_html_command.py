"""The command in a report, through a real shell and the real options, gives the same settings."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.cli import cli
from evalray.cli.options import given as given_flags
from evalray.report.html.command import command_for
from evalray.runs import Manifest
from evalray.suites import SUITES

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

COMMIT, OTHER = "a1" * 20, "b2" * 20
AWKWARD = [
    "it's",
    '"a b"',
    "$HOME `id` $(id) !!",
    "--json",
    "-",
    "a\\\nb",
    "*.csv",
    "~",
    "é\r\x1b'",
]


def repeated(suite, values, model_revision=None):
    kind = SUITES[suite].settings
    manifest = Manifest(
        suite=suite,
        settings=kind.parse(values).model_dump(mode="json"),
        model_revision=model_revision,
        fingerprint="",
        identity={},
        groups=[],
        input={},
        **dict.fromkeys(("shard_size", "shards", "samples"), 1),
    )
    script = f"evalray() {{ printf '%s\\0' \"$@\"; }}\n{command_for(manifest)}"
    printed = subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True)
    name, *arguments = map(os.fsdecode, printed.stdout.split(b"\0")[:-1])
    flags = given_flags(cli.commands[name].make_context(name, arguments).params)
    return kind.parse({key: value for key, value in flags.items() if key != "as_json"})


def check(suite, values):
    assert repeated(suite, values) == SUITES[suite].settings.parse(values)


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_survives(text):
    check("takedown", {"model": text, "data": text, "method": ["none", text], "split": ""})
    check("score", {"data": text, "column": {"truth": f"{text}=x"}, "blocklist": [text, "b"]})


@settings(max_examples=40)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_text_survives(text):
    check("score", {"data": text})


def test_every_kind_of_setting_survives():
    values = {"model": "m", "data": "d", "no_context": True, "thinking": True, "seed": -3}
    values |= {"temperature": 0.7, "top_p": 1e-7, "limit": 5, "workers": "1:4"}
    values |= {"max_errors": "100%", "fail_if": ["lcs_word > 20"], "backend": "vllm"}
    check("takedown", {**values, "engine_arg": {"overrides": '{"a": [1, "b"]}'}})


def test_the_device_does_not_depend_on_the_readers_environment(monkeypatch):
    monkeypatch.setenv("EVALRAY_DEVICE", "cuda")
    assert repeated("takedown", {"model": "m", "data": "d", "device": "auto"}).device == "auto"


@pytest.mark.parametrize(
    ("recorded", "pinned"),
    [
        (COMMIT, COMMIT),
        (f"{OTHER}+{COMMIT}", COMMIT),
        (f"{COMMIT}+files-0123456789abcdef", "main"),
        ("files-0123456789abcdef", "main"),
        ("server-0123456789abcdef", "main"),
    ],
)
def test_only_a_hub_commit_is_pinned(recorded, pinned):
    values = {"model": "m", "data": "d", "revision": "main"}
    assert repeated("takedown", values, recorded).revision == pinned


def test_the_command_cannot_replace_the_run():
    again = repeated("score", {"data": "d", "output": "run", "overwrite": True})
    assert (again.output, again.overwrite) == (None, False)
