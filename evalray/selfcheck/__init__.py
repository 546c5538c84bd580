"""The classes of the `selfcheckgpt` package, on the scorers of `evalray selfcheck`."""

from evalray.selfcheck.modeling_mqag import MQAG
from evalray.selfcheck.modeling_selfcheck import (
    SelfCheckBERTScore,
    SelfCheckLLMPrompt,
    SelfCheckMQAG,
    SelfCheckNgram,
    SelfCheckNLI,
)
from evalray.selfcheck.modeling_selfcheck_apiprompt import SelfCheckAPIPrompt

__all__ = [
    "MQAG",
    "SelfCheckAPIPrompt",
    "SelfCheckBERTScore",
    "SelfCheckLLMPrompt",
    "SelfCheckMQAG",
    "SelfCheckNLI",
    "SelfCheckNgram",
]
