"""The flags of CleanSlate's `validate` and of lm-eval, turned into evalray's settings."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import click

from evalray.cli.aliases import memorization as cleanslate
from evalray.errors import InputError
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

Values = dict[str, Any]

EPILOG = (
    "CleanSlate's flags and config.yaml work too, as in --dp-size and --batch-size auto, and "
    "lm-eval's --apply-chat-template. docs/validate.md lists them."
)

_PREFIX = "theirs_"
_NO_UPLOAD = "nothing is uploaded until `evalray export RUN --push-to-hub REPO`"


def their_options() -> Iterator[click.Option]:
    yield click.Option([_PREFIX + "workers", "--dp-size", "--data-parallel"], hidden=True)
    for name in ("hf_org", "push_suffix"):
        yield click.Option([_PREFIX + name, flag_of(name)], hidden=True)
    switches = {name: [flag_of(name)] for name in ("push", "no_push", "skip_done")}
    switches["chat"] = ["--apply-chat-template", "--apply_chat_template"]
    for name, flags in switches.items():
        yield click.Option([_PREFIX + name, *flags], is_flag=True, default=None, hidden=True)


def translate(command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]) -> Values:
    """`flags` win over `saved`, which are a file's."""
    ours = {name: value for name, value in flags.items() if not name.startswith(_PREFIX)}
    theirs = {k.removeprefix(_PREFIX): v for k, v in flags.items() if k.startswith(_PREFIX)}
    if "workers" in theirs and ours.setdefault("workers", theirs["workers"]) != theirs["workers"]:
        raise InputError("--dp-size and --workers set the same thing. Keep one.")
    if "chat" in theirs and ours.setdefault("prompt_style", "chat") != "chat":
        raise InputError("--apply-chat-template means --prompt-style chat. Keep one.")
    for name in sorted(theirs.keys() & {"push", "hf_org", "push_suffix"}):
        logger.warning("%s has no effect: %s.", flag_of(name), _NO_UPLOAD)
    # `eval` is about the windows of memorization, and `vllm` about a model that runs here.
    is_served = "base_url" in ours or "base_url" in saved
    unread = ("eval", "vllm") if is_served else ("eval",)
    sections = {name: value for name, value in saved.items() if name not in unread}
    values = cleanslate.translate(command, ours, sections)
    if str(values.get("batch_size")).startswith("auto"):
        del values["batch_size"]
    if is_served:
        values.setdefault("backend", "openai")
        values["base_url"] = _root(values["base_url"])
    return _judge_from_environment(values) | values


def _root(url: Any) -> str:
    """lm-eval is given the route itself."""
    return str(url).rstrip("/").removesuffix("/completions").removesuffix("/chat")


def _judge_from_environment(values: Values) -> Values:
    url, model = os.environ.get("JUDGE_BASE_URL"), os.environ.get("JUDGE_MODEL")
    listed = values.get("benchmarks", ())
    asked = listed if isinstance(listed, list | tuple) else [listed]
    names = {name.strip() for one in asked for name in str(one).split(",")}
    if not (url and model and names & {"cleanslate_qa", "full"}) or "judge" in values:
        return {}
    logger.info("As in CleanSlate, the judge is JUDGE_MODEL at JUDGE_BASE_URL.")
    return {"judge": model, "judge_base_url": _root(url), "judge_style": "plain"}
