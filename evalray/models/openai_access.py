"""A server's address and key, checked before anything is sent. A key goes only to its server."""

import json
import os
import re
from urllib.parse import urlsplit

from evalray.errors import InputError
from evalray.hosts import is_loopback
from evalray.models.openai_replies import REAL_KEY_LENGTH
from evalray.models.settings import ModelSettings
from evalray.settings import flag_of

GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
_KEY_VARIABLES = {
    "https://api.openai.com": "OPENAI_API_KEY",
    "https://api.anthropic.com": "ANTHROPIC_API_KEY",
    "https://generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "https://api.x.ai": "XAI_API_KEY",
    "https://api.deepseek.com": "DEEPSEEK_API_KEY",
    "https://api.groq.com": "GROQ_API_KEY",
    "https://api.mistral.ai": "MISTRAL_API_KEY",
    "https://openrouter.ai": "OPENROUTER_API_KEY",
}
# For a server that no service's variable is meant for.
_MODEL_KEY, _JUDGE_KEY = "MODEL_API_KEY", "JUDGE_API_KEY"
_SECRET_FIELD = re.compile(r'"[\w-]*(api.?key|authorization|password|secret)[\w-]*":', re.I)


def check_server_settings(settings: ModelSettings, key: str | None = None) -> None:
    """Contacts nothing, and never repeats the URL, which may hold a secret."""
    url = settings.base_url or ""
    if not _is_web_address(url):
        raise InputError("--base-url is not a web address. Write it as http://localhost:8000/v1.")
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", variable := key_variable(settings)):
        raise InputError(
            "--api-key-env takes the name of an environment variable, in capitals, and not the "
            "key itself. Write it as --api-key-env MY_API_KEY."
        )
    key, body = read_key(key, settings), json.dumps(settings.extra_body)
    is_real = len(key) >= REAL_KEY_LENGTH
    if re.search("[@?#]", url) or (is_real and key in url):
        raise InputError(
            "--base-url is saved with the run, so it cannot hold a user, password, key or query. "
            f"Remove them, and put the key in {variable}."
        )
    if _SECRET_FIELD.search(body) or (is_real and key in body):
        raise InputError(
            f"--extra-body is saved with the run, so it cannot hold a key. Put that in {variable}."
        )
    if url.rstrip("/").endswith("/completions"):
        raise InputError("--base-url must end before /chat/completions or /completions.")
    for name in ("dtype", "revision", "tp_size", "gpu_mem", "max_model_len", "batch_size"):
        if getattr(settings, name) != ModelSettings.model_fields[name].default:
            raise InputError(f"With --backend openai the server decides {flag_of(name)}. Drop it.")
    # EVALRAY_DEVICE alone is the machine's default, not a wish about this server.
    if settings.device == "cuda" and "device" in settings.model_fields_set:
        raise InputError("With --backend openai the server decides --device. Drop it.")


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def key_variable(settings: ModelSettings) -> str:
    """The environment variable whose key the model's server gets."""
    url = settings.base_url or ""
    return settings.api_key_env or _service_variable(url) or _own_variable(url, _MODEL_KEY)


def judge_key_variable(url: str, beside: ModelSettings | None) -> str | None:
    """For a judge at `url`, which shares a key with the model under test only on one server."""
    served = beside and beside.base_url
    if beside and served and _is_web_address(url) and _origin(served) == _origin(url):
        return key_variable(beside)
    if not _is_web_address(url) or _service_variable(url):
        return None
    return _JUDGE_KEY if served else _own_variable(url, _JUDGE_KEY)


def read_key(given: str | None, settings: ModelSettings) -> str:
    variable = key_variable(settings)
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"{variable} holds a space or an unusual character. Set it again.")
    return key


def _service_variable(url: str) -> str | None:
    # OpenAI's own client sends OPENAI_API_KEY there, so the two were set for one another.
    paired = {_origin(os.environ.get("OPENAI_BASE_URL", "")): "OPENAI_API_KEY"}
    return (_KEY_VARIABLES | paired).get(_origin(url))


def _own_variable(url: str, variable: str) -> str:
    """Where that is not set, a server on this machine gets OpenAI's."""
    is_local = is_loopback(urlsplit(url).hostname or "")
    return "OPENAI_API_KEY" if is_local and not os.environ.get(variable) else variable


def _origin(url: str) -> str:
    return "/".join(url.lower().split("/")[:3])
