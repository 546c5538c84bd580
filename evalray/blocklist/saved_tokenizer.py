"""The tokenizer that a blocklist carries, so that adding needs neither the model nor torch."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.storage import FileKind
from evalray.errors import InputError
from evalray.files import WorkerFile

TOKENIZER_FILE = FileKind(b"evalray.tokens\r\n", "blocklist's tokenizer")
_PROBE = " The 12345 ferries' café,\n\n \t déjà-vu… 渡し船 \U0001f600 don't STOP! "


class SavedTokenizer:
    """Loads only when it is used. Without a file it has just the name and the fingerprint."""

    def __init__(self, name: str, fingerprint: str, path: Path | None) -> None:
        self.name, self.fingerprint, self.path = name, fingerprint, path

    def __reduce__(self) -> tuple[Callable[..., "SavedTokenizer"], tuple[Any, ...]]:
        return SavedTokenizer, (self.name, self.fingerprint, self.path and WorkerFile(self.path))

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    @cached_property
    def _backend(self) -> Any:
        if self.path is None:
            raise InputError(f"This needs the tokenizer of {self.name}. Name the model with -m.")
        from tokenizers import Tokenizer

        content = TOKENIZER_FILE.read(self.path)[1]["json"]
        backend = Tokenizer.from_str(zlib.decompress(content.data).decode())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return backend


def save_tokenizer(tokenizer: Tokenizing, folder: Path) -> str | None:
    """The name of the file, or None where the definition alone gives other ids."""
    wrapper: Any = getattr(tokenizer, "transformers", None)
    if not hasattr(wrapper, "backend_tokenizer"):
        return None
    # A few classes treat the text in Python before their backend sees it.
    methods = (getattr(type(wrapper), name, None) for name in ("__call__", "_encode_plus"))
    if not all(m.__module__.startswith("transformers.tokenization_") for m in methods if m):
        return None
    probes = [_PROBE, _PROBE.strip(), *(f"a{one} b" for one in wrapper.all_special_tokens[:9])]
    expected = tokenizer.encode_texts(probes)
    try:
        definition = wrapper.backend_tokenizer.to_str().encode()
    except Exception:  # The library has no narrower error for a part that is written in Python.
        return None
    path = folder / f"{hashlib.sha256(definition).hexdigest()[:32]}.tokenizer"
    TOKENIZER_FILE.write(path, {}, {"json": np.frombuffer(zlib.compress(definition, 1), np.uint8)})
    return path.name if SavedTokenizer("", "", path).encode_texts(probes) == expected else None
