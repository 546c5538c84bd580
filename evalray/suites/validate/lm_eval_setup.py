"""Keeping lm-eval quiet, offline where its tasks are, and away from the caller's state."""

import io
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np

from evalray._util.extras import require
from evalray.errors import EvalrayError, InputError, describe
from evalray.metrics.answers import exact_match, normalize_answer, word_f1
from evalray.models.hub import quiet_libraries

# lm-eval's defaults. Some tasks shuffle their choices with the global generators.
_PYTHON_SEED, _NUMPY_SEED = 0, 1234
_OFFLINE = {"ConnectionError", "TransportError", "OfflineModeIsEnabled"}


def set_up() -> None:
    """Call before lm-eval is imported."""
    require("validate", "lm_eval")
    quiet_libraries()
    # Else even a local file is reported to a counter of downloads, here and by `evaluate`.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(os.environ.get("LMEVAL_LOG_LEVEL", "ERROR").upper())
    _restore_squad_metrics()


def _restore_squad_metrics() -> None:
    """CoQA, ReCoRD and others import these from transformers, whose later releases lack them."""
    name, found = "transformers.data.metrics", find_spec("transformers")
    if not found or (Path(str(found.origin)).parent / "data" / "metrics").exists():
        return
    package, module = ModuleType(name), ModuleType(f"{name}.squad_metrics")
    vars(package).update(squad_metrics=module)
    vars(module).update(
        normalize_answer=lambda text: normalize_answer(text, "paper"),
        compute_exact=lambda right, given: int(exact_match(given, [right], "paper")),
        compute_f1=lambda right, given: word_f1(given, [right], "paper"),
    )
    sys.modules.update({one.__name__: one for one in (package, module)})


@contextmanager
def task_code(allow_code: bool) -> Iterator[None]:
    """What a task prints must not spoil --json. `evaluate` asks for consent in a variable."""
    consents = allow_code and "HF_ALLOW_CODE_EVAL" not in os.environ
    if consents:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if consents:
            del os.environ["HF_ALLOW_CODE_EVAL"]


@contextmanager
def without_progress_bars() -> Iterator[None]:
    with redirect_stderr(io.StringIO()):
        yield


@contextmanager
def seeded_as_lm_eval() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def blaming(task: str) -> Iterator[None]:
    """A task's files and code can raise anything."""
    try:
        yield
    except EvalrayError:
        raise
    except Exception as error:
        cause = describe(error) + (f" ({describe(error.__cause__)})" if error.__cause__ else "")
        raise InputError(f"Cannot use the task {task}. {cause}\n{_way_out(error)}") from error


def _way_out(error: Exception) -> str:
    if {kind.__name__ for kind in type(error).__mro__} & _OFFLINE or "the Hub" in str(error):
        return (
            "Its data is on the Hugging Face hub. Check the network, HF_HUB_OFFLINE and HF_TOKEN, "
            "or give a task with local data_files through --include-path."
        )
    if isinstance(error, ImportError):
        return "Install the package that the task needs; lm-eval has an extra for many."
    if isinstance(error, FileNotFoundError):
        return "As in lm-eval, a relative path in data_files starts at the current folder."
    return "Check its file, its data and --num-fewshot. EVALRAY_DEBUG=1 shows where this came from."
