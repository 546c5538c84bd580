"""Whether a checkpoint was trained for the job that it is given.

transformers loads any weights whose names fit. It runs BERT as a causal model, which sees the token
that it predicts, and a reward model with its embeddings for a head.
"""

import re
from dataclasses import replace

from evalray.errors import InputError
from evalray.models.adapters import check_adapter, may_adapt_embeddings
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.thinking import has_other_markers

_WRITES = ("Causal|Generation|2Seq|ToText", "a language model that writes text")
# For each job, as transformers' classes name it: the heads that serve, and what to give instead.
# Old classifiers still name the model that they were tuned from.
_JOBS = {
    "CausalLM": _WRITES,
    "Seq2SeqLM": _WRITES,
    "MaskedLM": ("MaskedLM|PreTraining|Generation", "a masked language model"),
    "SequenceClassification": ("Sequence|MaskedLM|PreTraining", "a classifier of whole texts"),
    "MultipleChoice": ("MultipleChoice|MaskedLM|PreTraining", "a multiple-choice model"),
}
# Settings of a config under which each token sees those after it.
_BOTH_WAYS = {
    "use_bidirectional_attention": (True, "all"),
    "is_causal": (False,),
    "attn_type": ("bi",),
}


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
    heads = [re.search(r"For([A-Z]\w*)$", name) for name in names]
    if heads and all(head and not re.search(serves, head[1]) for head in heads):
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
