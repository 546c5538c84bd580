"""Data sets on the Hugging Face Hub, streamed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalray.data.layouts import ColumnMatcher, Records
from evalray.data.source import Source
from evalray.errors import InputError, describe, did_you_mean

_TIMEOUT_SECONDS = 15
# The configuration and split to use when the user names none.
_DEFAULTS = {"boyiwei/cotaeval": ("news_infringement", "blocklisted")}


def read_hub(name: str, source: Source, matcher: ColumnMatcher) -> Records:
    if source.encoding is not None:
        raise InputError(f"--encoding is for files, but {name} is a hub data set.")
    chosen = None
    with _explained(name):
        for number, record in enumerate(_stream(name, source), 1):
            chosen = chosen or matcher.choose(list(record), name)
            origin = f"{name}, row {number}"
            yield origin, matcher.cells(record, origin, can_be_mended=False)
    if chosen is None:
        raise InputError(f"{name} holds no rows.")


def _stream(name: str, source: Source) -> Any:
    from huggingface_hub import HfApi

    # One request without retries fails fast, and pins every later one to the same commit.
    revision = HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS).sha

    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a host other than the hub
    default_config, default_split = _DEFAULTS.get(name.lower(), (None, None))
    config = source.config or default_config
    path = f"hf://datasets/{name}" if Path(name).exists() else name
    try:
        builder = datasets.load_dataset_builder(path, config, revision=revision)
    except ValueError:
        configs = datasets.get_dataset_config_names(path, revision=revision)
        _pick(name, "configuration", "--data-config", config, configs)
        raise
    if builder.name == "csv":  # or pandas reads the words NA, null and None as missing
        builder.config.keep_default_na = False
        builder.config.na_values = [""]
    splits = builder.as_streaming_dataset()
    wanted = source.split or (default_split if default_split in splits else None)
    return splits[_pick(name, "split", "--split", wanted, [str(split) for split in splits])]


def _pick(name: str, kind: str, flag: str, wanted: str | None, choices: Sequence[str]) -> str:
    if wanted is None and len(choices) == 1:
        return choices[0]
    if wanted is not None and wanted in choices:
        return wanted
    problem = (
        f"has several {kind}s."
        if wanted is None
        else f"has no {kind} {wanted!r}.{did_you_mean(wanted, choices)}"
    )
    raise InputError(f"{name} {problem} Pass {flag} with one of: {', '.join(choices)}.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's libraries raise those of whatever they call
        raise InputError(_explain(name, error)) from error


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    # `datasets` drops the cause of this one.
    if isinstance(error, errors.GatedRepoError) or "is a gated dataset" in str(error):
        return (
            f"The hub data set {name} is gated. Ask for access on its page, then run "
            "'hf auth login' or set HF_TOKEN."
        )
    if any(isinstance(cause, errors.RepositoryNotFoundError) for cause in causes):
        return (
            f"{name} is neither a local path nor a data set on the hub. Check the spelling; for a "
            "private data set, run 'hf auth login' or set HF_TOKEN."
        )
    # By name, because the HTTP library differs between versions of huggingface_hub.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if kinds & {"ConnectionError", "TransportError"}:
        return (
            f"{name} is not a local path, and the hub cannot be reached. Check the network and "
            "HF_HUB_OFFLINE, or download the data and name the file."
        )
    return f"Cannot read the hub data set {name}: {describe(error)}"
