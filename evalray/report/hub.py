"""Uploading a run to the Hugging Face hub. Samples hold protected text, so privately by default."""

import logging
from pathlib import Path

from evalray.errors import EvalrayError, InputError
from evalray.models.hub import quiet_libraries
from evalray.report.export import warn_if_unsound
from evalray.report.markdown import markdown_summary
from evalray.report.run import Run

logger = logging.getLogger(__name__)

_CARD = """---
tags: [evalray]
configs:
- config_name: default
  data_files: samples/*.parquet
---

# An evalray {suite} run

{summary}"""
# What the hub may put in a repository when it makes one.
_STARTER_FILES = {".gitattributes", "README.md"}
_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


def push_to_hub(run: Run, repository: str, *, public: bool = False) -> None:
    """Put the run in a data set repository, in one commit that replaces any earlier run."""
    quiet_libraries()
    from huggingface_hub import errors, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        raise InputError(f"--push-to-hub '{repository}': give a name such as owner/name.") from None
    if not (token := get_token()):
        raise InputError(f"--push-to-hub needs a Hugging Face token. {_LOG_IN}")
    warn_if_unsound(run)
    files = _files(run)
    try:
        _upload(files, repository, public, token)
    except EvalrayError:
        raise
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        said = " ".join((error.server_message or "").replace(token, "***").split())[:200]
        advice = _LOG_IN if status in (401, 403, 404) else "Check the name, or try again later."
        raise EvalrayError(
            f"The hub refused '{repository}' (HTTP {status}{said and ': ' + said}). {advice}"
        ) from None
    except Exception as error:
        # The message of a transport's error can quote the request's headers.
        raise EvalrayError(
            f"The upload to '{repository}' failed ({type(error).__name__}). "
            "Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE."
        ) from None


def _files(run: Run) -> dict[str, Path | bytes]:
    """Only the run's own files, whatever else is in its folder."""
    folder = run.folder
    # Reading a shard checks it.
    for _ in folder.shards():
        pass
    tops = (folder.manifest_path, folder.summary_path, folder.report_path)
    paths = {path.name: path for path in tops if path.exists()}
    paths |= {f"samples/{path.name}": path for path in folder.shard_paths()}
    card = _CARD.format(suite=run.manifest.suite, summary=markdown_summary(run))
    own = {name: one if isinstance(one, Path) else one.read_bytes() for name, one in paths.items()}
    return {**own, "README.md": card.encode()}


def _upload(files: dict[str, Path | bytes], repository: str, public: bool, token: str) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi(token=token)
    url = api.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
    found = api.dataset_info(url.repo_id)
    if not (found.private or public):
        raise InputError(
            f"'{url.repo_id}' exists and is public, and the samples hold protected text. "
            "Give another name, or pass --public."
        )
    present = {file.rfilename for file in found.siblings or []}
    if present - _STARTER_FILES and "manifest.json" not in present:
        raise InputError(f"'{url.repo_id}' holds something other than a run. Give another name.")
    # Shards of an earlier, longer run would be read as part of this one.
    stale = [
        name
        for name in sorted(present - files.keys())
        if name.startswith("samples/shard-") or name in ("summary.json", "report.html")
    ]
    api.create_commit(
        url.repo_id,
        [
            *(CommitOperationAdd(*file) for file in files.items()),
            *map(CommitOperationDelete, stale),
        ],
        commit_message="Add an evalray run",
        repo_type="dataset",
    )
    logger.info("Pushed to %s (%s)", url, "private" if found.private else "public")
