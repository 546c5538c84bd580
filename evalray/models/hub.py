"""Finding a model's files, on disk or on the Hugging Face hub, with one clear line on failure."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalray._util.files import cached_bytes, file_hash
from evalray._util.provenance import Stamp, changed_meanwhile, watch
from evalray.errors import InputError, describe
from evalray.hashing import digest

_LARGE = 2**29
_MODEL_FILES = {".bin", ".jinja", ".json", ".model", ".py", ".safetensors", ".tiktoken", ".txt"}
_WEIGHTS = {".bin", ".safetensors"}


def quiet_libraries() -> None:
    """No usage reports, conversion jobs or chatter, unless the user's environment asks."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def whole_cause(error: BaseException) -> str:
    """torch, transformers and PEFT give the reason after a message's first line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 600, placeholder=" ...")


def find_file(model: str, revision: str | None, *names: str) -> Path | None:
    """The first of these files that the model has, downloaded if need be."""
    quiet_libraries()
    if Path(model).is_dir():
        return next((Path(model, name) for name in names if Path(model, name).is_file()), None)
    if Path(model).exists():
        raise InputError(f"The model '{model}' is a file. Give the folder that holds config.json.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise InputError(f"The model folder '{model}' does not exist. Check the path.")
    return next(filter(None, (_download(model, revision, name) for name in names)), None)


def _download(model: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"The model '{model}' is gated. Accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"The model '{model}' has no revision '{revision}'.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        if _is_cached(model, revision):
            return None
        raise InputError(_not_found(model, error)) from None


def _is_cached(model: str, revision: str | None) -> bool:
    """Offline, a cached model simply lacks the files that were never fetched."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return any(
            isinstance(try_to_load_from_cache(model, config, revision=revision), str)
            for config in ("config.json", "adapter_config.json")
        )
    except errors.HFValidationError:
        return False


def _not_found(model: str, error: BaseException) -> str:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(error, ValueError) or status in (401, 403, 404):
        return (
            f"The model '{model}' is neither a folder here nor open to you on the Hugging Face "
            "hub. Check the spelling. If it is private or gated, set HF_TOKEN."
        )
    return (
        f"The model '{model}' is not a folder here, is not cached, and the Hugging Face hub "
        f"cannot be reached ({describe(error.__cause__ or error)}). Connect, or give a folder."
    )


def content_revision(model: str, config_file: Path) -> str:
    """The commit of a hub model, or a hash of a folder's files."""
    if not Path(model).is_dir():
        return config_file.parent.name
    files = sorted(path for path in Path(model).iterdir() if path.suffix in _MODEL_FILES)
    if not any(path.suffix in _WEIGHTS for path in files):
        raise InputError(f"The model folder '{model}' holds no weights (*.safetensors or *.bin).")
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_content_hash, files, list(map(watch, files))))
    return "files-" + digest([(path.name, own) for path, own in zip(files, hashes, strict=True)])


def _content_hash(path: Path, stamp: Stamp) -> str:
    """A large file is read once on a machine, and again only after anything has touched it."""
    if stamp.size < _LARGE:
        return file_hash(path)

    def read() -> bytes:
        content = file_hash(path)
        if Stamp.of(path) != stamp:
            raise changed_meanwhile(str(path))
        return content.encode()

    return cached_bytes("weights", digest(str(path.resolve()), stamp), read).decode()
