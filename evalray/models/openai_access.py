"""A server's address and key, checked before anything is sent."""

import os
import re
from urllib.parse import urlsplit

from evalray.errors import InputError
from evalray.models.openai_replies import REAL_KEY_LENGTH
from evalray.models.settings import ModelSettings
from evalray.settings import flag_of

GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"


def check_server_settings(settings: ModelSettings, key: str | None = None) -> None:
    """Contacts nothing, and never repeats the URL, which may hold a secret."""
    url, key = settings.base_url or "", read_key(key, settings.base_url)
    if re.search("[@?#]", url) or (len(key) >= REAL_KEY_LENGTH and key in url):
        raise InputError(
            "--base-url is saved with the run, so it cannot hold a user, password, key or query. "
            "Remove them, and put the key in OPENAI_API_KEY."
        )
    if not _is_web_address(url):
        raise InputError("--base-url is not a web address. Write it as http://localhost:8000/v1.")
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


def key_variable(url: str | None) -> str:
    """GEMINI_API_KEY goes to Google alone."""
    is_google = (url or "").startswith(GEMINI_URL) and os.environ.get("GEMINI_API_KEY", "").strip()
    return "GEMINI_API_KEY" if is_google else "OPENAI_API_KEY"


def read_key(given: str | None, url: str | None) -> str:
    variable = key_variable(url)
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"{variable} holds a space or an unusual character. Set it again.")
    return key
