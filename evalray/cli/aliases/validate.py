"""The flags of CleanSlate's `validate` and of lm-eval, turned into evalray's settings."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import click

from evalray.cli.aliases.cleanslate import UPLOADS, warn_of_uploads, with_config
from evalray.cli.aliases.flags import Values, set_once, split_flags
from evalray.errors import InputError
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

EPILOG = (
    "CleanSlate's flags and config.yaml work too, as in --dp-size and --batch-size auto, and "
    "lm-eval's --apply-chat-template. docs/guides/validate.md lists them."
)

_PREFIX = "theirs_"


def their_options() -> Iterator[click.Option]:
    yield click.Option([_PREFIX + "workers", "--dp-size", "--data-parallel"], hidden=True)
    for name in UPLOADS:
        yield click.Option([_PREFIX + name, flag_of(name)], hidden=True)
    switches = {name: [flag_of(name)] for name in ("push", "no_push", "skip_done")}
    switches["chat"] = ["--apply-chat-template", "--apply_chat_template"]
    for name, flags in switches.items():
        yield click.Option([_PREFIX + name, *flags], is_flag=True, default=None, hidden=True)


def translate(command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]) -> Values:
    ours, theirs = split_flags(flags, _PREFIX)
    if "workers" in theirs:
        set_once(ours, "workers", theirs["workers"], "--dp-size")
    if "chat" in theirs and ours.setdefault("prompt_style", "chat") != "chat":
        raise InputError("--apply-chat-template means --prompt-style chat. Keep one.")
    warn_of_uploads(theirs)
    # `eval` is about the windows of memorization, and `vllm` about a model that runs here.
    is_served = "base_url" in ours or "base_url" in saved
    unread = ("eval", "vllm") if is_served else ("eval",)
    sections = {name: value for name, value in saved.items() if name not in unread}
    values = with_config(ours, sections)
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
