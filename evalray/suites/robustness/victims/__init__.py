"""The three kinds of model under test, and which of them `-m` names."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.classifier import ClassifierSpec
from evalray.own_code import code_of, load_plugin
from evalray.settings import flag_of
from evalray.suites.robustness.labels import as_number, classes_of_data, listed
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.victims.base import Victim
from evalray.suites.robustness.victims.classifier import ClassifierVictim
from evalray.suites.robustness.victims.function import FunctionVictim
from evalray.suites.robustness.victims.prompted import PromptedVictim

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")
_GENERATIVE = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "Seq2SeqLM")
_FOR_PROMPTS = ("prompt", "prompt_style", "completion_len", "thinking", "tp_size")
_FOR_WEIGHTS = ("revision", "dtype", "max_model_len")


def find_victim(
    settings: RobustnessSettings, labels: Collection[str], first_class: int, pairs: bool
) -> Victim:
    """`labels` are the data's, which name the classes where nothing else does."""
    of_data = classes_of_data(labels, settings.label_map, first_class)
    victim: Victim
    if settings.backend == "openai":
        victim = _prompted(settings, of_data, pairs)
    elif _FUNCTION.fullmatch(settings.model) and not Path(settings.model).is_dir():
        victim = _function(settings, of_data)
    elif _classifies(settings):
        _refuse(settings, _FOR_PROMPTS, "a classifier")
        found = (settings.model, "--model", settings.revision, settings.trust_remote_code)
        victim = ClassifierVictim(ClassifierSpec.find(*found), settings)
    else:
        victim = _prompted(settings, of_data, pairs)
    # A replay needs only labels, whatever guided its variants.
    if not settings.replay:
        _check_mode(victim, settings.mode)
    return victim


def _function(settings: RobustnessSettings, of_data: list[str]) -> FunctionVictim:
    _refuse(settings, (*_FOR_PROMPTS, *_FOR_WEIGHTS), "a function")
    function = load_plugin(settings.model, "--model")
    if not callable(function) or isinstance(function, type):
        raise InputError(f"--model {settings.model} is not a function from texts to labels.")
    revision = f"{settings.model.rpartition(':')[2]}-{code_of(function)}"
    classes = settings.label or of_data
    return FunctionVictim(function, revision, classes, bool(settings.label), settings.batch_size)


def _prompted(settings: RobustnessSettings, of_data: list[str], pairs: bool) -> PromptedVictim:
    spec = ModelSpec.find(settings)
    is_named = len(of_data) > 1 and all(as_number(name) is None for name in of_data)
    if not settings.label and not is_named:
        raise InputError(
            f"'{settings.model}' is a language model, which needs a word for each class, and the "
            f"labels read are {listed(of_data)}. Name the classes in the order of their numbers, "
            "as in --label negative --label positive."
        )
    return PromptedVictim(spec, settings, settings.label or of_data, pairs)


def _classifies(settings: RobustnessSettings) -> bool:
    checkpoint = find_checkpoint(settings.model, settings.revision, settings.trust_remote_code)
    config = checkpoint.config
    kinds: list[str] = config.get("architectures") or []
    if any("SequenceClassification" in kind for kind in kinds) or _adapts_to_classes(checkpoint):
        return True
    if any(kind.endswith(_GENERATIVE) for kind in (*kinds, *config.get("auto_map", ()))):
        return False
    if not kinds or config.get("auto_map"):
        return "id2label" in config
    raise InputError(
        f"'{settings.model}' is a {kinds[0]}, which neither classifies a text nor answers a "
        "prompt. Give a fine-tuned classifier; jobs/train_classifier.py makes one."
    )


def _adapts_to_classes(checkpoint: Checkpoint) -> bool:
    file = checkpoint.adapter and checkpoint.adapter.find("adapter_config.json")
    return bool(file and json.loads(file.read_bytes()).get("task_type") == "SEQ_CLS")


def _refuse(settings: RobustnessSettings, names: tuple[str, ...], kind: str) -> None:
    given = [flag_of(name) for name in names if settings.is_changed(name)]
    for flag in [*given, *["--backend vllm"] * (settings.backend == "vllm")]:
        raise InputError(f"'{settings.model}' is {kind}, to which {flag} means nothing. Drop it.")


def _check_mode(victim: Victim, mode: str) -> None:
    reads_replies = isinstance(victim, PromptedVictim) and victim.reads_replies
    if mode == "gradient" and not (isinstance(victim, ClassifierVictim) and victim.has_gradients):
        raise InputError(
            "--mode gradient needs a Hugging Face classifier that is not an encoder-decoder. "
            f"Use --mode {'decision' if reads_replies else 'score'}."
        )
    if mode == "score" and reads_replies:
        raise InputError(
            "--mode score needs a score for each class, which neither a server nor a thinking "
            "model gives. Use --mode decision."
        )
