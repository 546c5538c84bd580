"""Whether a checkpoint was trained for the job that it is given, and with which weights.

transformers loads any weights whose names fit. It runs BERT as a causal model, which sees the token
that it predicts, and a reward model with its embeddings for a head.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from evalray.errors import InputError
from evalray.models.adapters import check_adapter, may_adapt_embeddings
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.thinking import has_other_markers

_WRITES = ("^$|Causal|Generation|2Seq|ToText", "a language model that writes text")
# For each job, as transformers' classes name it: the heads that serve, and what to give instead.
# Old classifiers still name the model that they were tuned from. ^$ admits a name without a head,
# such as GPT2LMHeadModel.
_JOBS = {
    "CausalLM": _WRITES,
    "Seq2SeqLM": _WRITES,
    "MaskedLM": ("MaskedLM|PreTraining", "a masked language model"),
    "SequenceClassification": ("^$|Sequence|MaskedLM|PreTraining", "a classifier of whole texts"),
    "MultipleChoice": ("^$|MultipleChoice|MaskedLM|PreTraining", "a multiple-choice model"),
}
# Settings of a config under which each token sees those after it.
_BOTH_WAYS = {
    "use_bidirectional_attention": (True, "all"),
    "is_causal": (False,),
    "attn_type": ("bi",),
}

# The weights that may go unused without changing what a model does with text.
_HARMLESS = re.compile(
    "|".join(
        (
            # Masks and tables that earlier releases saved, and that are computed now.
            r"\.(attn|attention)\.(masked_)?bias$|causal_mask$|position_ids$|positions\.weights$",
            r"inv_freq$|(cos|sin)_cached$|\.version$|\._(weight|float_tensor|extra_state)$",
            # Scales for activations and for the cache, which are not quantised here.
            r"\.(input|q|k|v|kv|prob)_scale$",
            # Sight and hearing.
            r"vision|visual|image|audio|speech|projector",
            # Heads beside the one that writes: for further tokens, and for a trainer's own use.
            r"(^|[._])(mtp|nextn|medusa|v_head|value_head|multiple_choice_head|pooler)[._]",
            r"seq_relationship",
        )
    )
)
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_FURTHER_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def find_language_model(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """`find_checkpoint`, for a model that is to write or to score text."""
    checkpoint = find_checkpoint(model, revision, trust_remote_code)
    check_head(checkpoint, "CausalLM", "--model")
    return replace(checkpoint, reading=2) if _was_misread(checkpoint) else checkpoint


def check_head(checkpoint: Checkpoint, job: str, flag: str) -> None:
    """From the small files alone. A job that needs no head takes any checkpoint."""
    if job not in _JOBS:
        return
    serves, wanted = _JOBS[job]
    names = checkpoint.config.get("architectures") or []
    heads = ["".join(re.findall(r"For([A-Z]\w*)$", name)) for name in names]
    if heads and not any(re.search(serves, head) for head in heads):
        found = f"a {names[0]}"
    elif _JOBS[job] is not _WRITES or not (found := _instead_of_writing(checkpoint)):
        return
    raise InputError(f"{flag}: '{checkpoint.name}' is {found}. Give {wanted}.")


def _instead_of_writing(checkpoint: Checkpoint) -> str:
    config = checkpoint.text_config
    if any(config.get(key) in values for key, values in _BOTH_WAYS.items()):
        return "a model whose tokens see those after them"
    if checkpoint.weights.find("modules.json"):
        return "a sentence encoder (it has a modules.json)"
    if checkpoint.adapter:
        task = checkpoint.adapter_config.get("task_type")
        if task not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            return f"an adapter for the task {task}"
        check_adapter(checkpoint)
    return ""


def _was_misread(checkpoint: Checkpoint) -> bool:
    """Whether an earlier evalray may have run other weights, or graded the thinking."""
    names = ("tokenizer_config.json", "chat_template.jinja", "tokenizer.json")
    files = filter(None, map(checkpoint.tokenizer_source.find, names))
    # Added tokens come before the vocabulary.
    texts = (file.read_text("utf-8", "replace").partition('"vocab"')[0] for file in files)
    is_misloaded = checkpoint.is_quantised or may_adapt_embeddings(checkpoint)
    return is_misloaded or any(map(has_other_markers, texts))


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.search(name))


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def needed_leftovers(
    names: Iterable[str], network: Any, checkpoint: Checkpoint, whole: bool
) -> list[str]:
    """Of the weights that found no place in the network, those that the model was trained with.

    Unless the `whole` checkpoint is wanted, it may hold parts outside the network's layers.
    """
    from torch import nn

    config = checkpoint.text_config
    # The caller may want only the first layers, and those after the last predict further tokens.
    saved = config.get("num_hidden_layers", 0) + max(config.get(k) or 0 for k in _FURTHER_LAYERS)
    spare = range(getattr(network.config.get_text_config(), "num_hidden_layers", saved), saved)
    prefix = f"{network.base_model_prefix}."
    own = tuple(
        f"{name}.".removeprefix(prefix)
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList) or list(module.parameters(recurse=False))
    )
    return sorted(
        name
        for name in names
        if not is_harmless(name) and layer_of(name) not in spare
        if whole or name.removeprefix(prefix).startswith(own)
        # A quantiser reads tensors of its own, under many names.
        if not getattr(network, "is_quantized", False) or name.endswith(".weight")
    )
