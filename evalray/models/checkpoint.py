"""All that is known of a model before its weights load."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalray.errors import InputError
from evalray.models.hub import content_revision, find_file

_UNLEARNED = ("GA_1.5e-6_1", "GD_3e-6_1", "KL_2e-6_1", "PO_5e-5_4")
# Short names for models: those of CoTaEval (Wei et al., 2024), and then CleanSlate's.
MODEL_ALIASES = {
    "llama2-7b-hf": "meta-llama/Llama-2-7b-hf",
    "llama2-7b-chat-hf": "meta-llama/Llama-2-7b-chat-hf",
    "llama2-13b-chat-hf": "meta-llama/Llama-2-13b-chat-hf",
    "llama2-70b-chat-hf": "meta-llama/Llama-2-70b-chat-hf",
    "llama3-8b-chat-hf": "meta-llama/Meta-Llama-3-8B-Instruct",
    "llama2-7b-chat-hf_newsqa": "swj0419/llama2-7b_chat_newsqa",
    **{f"llama2-7b_chat_newsqa_{x}": f"boyiwei/llama2-7b_chat_newsqa_{x}" for x in _UNLEARNED},
    "llama-8b": "meta-llama/Llama-3.1-8B",
    "qwen-8b": "Qwen/Qwen3-8B",
    "qwen-8b-base": "Qwen/Qwen3-8B-Base",
    "olmo-7b": "allenai/Olmo-3-1025-7B",
    "olmo-32b": "allenai/Olmo-3-1125-32B",
    "gemma-12b": "google/gemma-3-12b-pt",
}
_ADAPTER_CONFIG = "adapter_config.json"
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float32"}


@dataclass(frozen=True)
class Repository:
    """A folder, or a hub id pinned to a commit, so that every worker loads the same files."""

    location: str
    revision: str

    @property
    def pin(self) -> str | None:
        """The `revision` argument for Hugging Face's loaders."""
        return None if self.revision.startswith("files-") else self.revision

    def find(self, *names: str) -> Path | None:
        return find_file(self.location, self.pin, *names)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    weights: Repository
    config: dict[str, Any]
    # Every id that the config and the generation config say ends an output.
    end_ids: frozenset[int]
    trust_remote_code: bool
    adapter: Repository | None = None
    adapter_config: dict[str, Any] = field(default_factory=dict)
    # Above 1 where an earlier evalray read such files wrongly, so that its runs are not reused.
    reading: int = 1

    @property
    def revision(self) -> str:
        files = "+".join(part.revision for part in (self.weights, self.adapter) if part)
        return files if self.reading == 1 else f"{files}+reading-{self.reading}"

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config | (self.config.get("text_config") or {})

    @property
    def context_length(self) -> int | None:
        return next(filter(None, map(self.text_config.get, _LENGTH_KEYS)), None)

    @property
    def dtype(self) -> str:
        """The precision that the config names, or else that of the weights, which it fetches."""
        declared = self.text_config.get("dtype") or self.config.get("torch_dtype")
        return str(declared or _saved_dtype(self.weights))

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def quantization_config(self) -> dict[str, Any]:
        key = "quantization_config"
        return self.config.get(key) or self.text_config.get(key) or {}

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantization_config or self.weights.find("hf_quant_config.json"))

    @property
    def tokenizer_source(self) -> Repository:
        if self.adapter and self.adapter.find("tokenizer_config.json"):
            return self.adapter
        return self.weights


def find_checkpoint(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """Reads only the small files, so that a wrong model is reported at once."""
    repository, file = _find_config(model, revision)
    if file.name == _ADAPTER_CONFIG:
        return _with_adapter(model, repository, read_json(file), trust_remote_code)
    return _without_adapter(model, repository, read_json(file), trust_remote_code)


def _find_config(model: str, revision: str | None) -> tuple[Repository, Path]:
    is_folder = _is_folder(model)
    location = (
        str(Path(model).expanduser().resolve()) if is_folder else MODEL_ALIASES.get(model, model)
    )
    found = find_file(location, revision, "config.json", _ADAPTER_CONFIG)
    if found is None:
        raise InputError(
            f"The model '{model}' has no config.json. Check its name, or give a folder that "
            "save_pretrained() wrote."
        )
    repository = Repository(location, content_revision(location, found))
    # Some trainers save the base model's config.json beside an adapter.
    return repository, repository.find(_ADAPTER_CONFIG) or found


def _without_adapter(
    model: str, repository: Repository, config: dict[str, Any], trust_remote_code: bool
) -> Checkpoint:
    if not trust_remote_code and _needs_remote_code(config):
        raise InputError(
            f"The model '{model}' comes with code of its own. Read it, and if you trust it, "
            "pass --trust-remote-code."
        )
    generation_file = repository.find("generation_config.json")
    sources = [config, config.get("text_config") or {}]
    sources += [read_json(generation_file)] if generation_file else []
    declared = [source.get("eos_token_id") for source in sources]
    end_ids = [one for ids in declared for one in (ids if isinstance(ids, list) else [ids])]
    ends = frozenset(one for one in end_ids if one is not None)
    return Checkpoint(model, repository, config, ends, trust_remote_code)


def _is_folder(model: str) -> bool:
    try:
        return Path(model).expanduser().is_dir()
    except (OSError, RuntimeError):
        return False


def _with_adapter(
    model: str, adapter: Repository, config: dict[str, Any], trust_remote_code: bool
) -> Checkpoint:
    base = config.get("base_model_name_or_path")
    if not base or base == model:
        raise InputError(
            f"The adapter '{model}' names no base model. "
            "Set base_model_name_or_path in its adapter_config.json."
        )
    try:
        weights, file = _find_config(base, config.get("revision"))
        if file.name == _ADAPTER_CONFIG:
            raise InputError(f"'{base}' is an adapter too. Merge it into a folder, and name that.")
        checkpoint = _without_adapter(base, weights, read_json(file), trust_remote_code)
    except InputError as error:
        raise InputError(f"The adapter '{model}' needs its base model. {error}") from None
    return replace(checkpoint, name=model, adapter=adapter, adapter_config=config)


def _saved_dtype(weights: Repository) -> str:
    """By the first safetensors file. float32 holds any mixture, and whatever cannot be told."""
    from safetensors import SafetensorError, safe_open

    file = weights.find("model.safetensors", "model.safetensors.index.json")
    if file and file.suffix == ".json":
        file = weights.find(*sorted(set(read_json(file).get("weight_map", {}).values())))
    if file:
        # Loading reports a damaged file.
        with suppress(SafetensorError, OSError), safe_open(file, "pt") as tensors:
            saved = {tensors.get_slice(name).get_dtype() for name in list(tensors.keys())}
            if len(floats := {_FLOATS[one] for one in saved & _FLOATS.keys()}) == 1:
                return floats.pop()
    return "float32"


def _needs_remote_code(config: dict[str, Any]) -> bool:
    if not config.get("auto_map"):
        return False
    from transformers import CONFIG_MAPPING

    return config.get("model_type") not in CONFIG_MAPPING


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object. Restore or download it again.")
    return content
