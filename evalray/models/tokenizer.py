"""The one place where text becomes ids and ids become text."""

import re
import threading
from collections.abc import Callable, Sequence
from datetime import date
from functools import cache, cached_property
from typing import Any

from evalray.errors import InputError
from evalray.hashing import digest
from evalray.methods import Message
from evalray.models.checkpoint import Checkpoint, find_checkpoint, read_json
from evalray.models.contract import Prompt
from evalray.models.hub import quiet_libraries, whole_cause
from evalray.models.thinking import Conventions

# Some templates print today's date, which would give a resumed run other prompts.
_TEMPLATE_DATE = date(2025, 1, 1)
# Private-use characters stand in for the users' text while a template is taken apart.
_SLOT = "\ue000{}\ue001"
_SLOTS = re.compile(_SLOT.format(r"(\d+)"))
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# What a decoder shows for a character whose bytes are not all there.
REPLACEMENT = "\ufffd"
# Tokens before a new one that are decoded with it, since they may change how it reads.
_ANCHOR = 4
_LOADED: dict[tuple[str, str, bool], "Tokenizer"] = {}


class Tokenizer:
    """Special tokens come from the tokenizer's convention or template, never from users' text."""

    def __init__(self, checkpoint: Checkpoint, thinking: bool = False) -> None:
        self._checkpoint = checkpoint
        self.name = checkpoint.name
        self.thinking = thinking
        self.transformers = _load(checkpoint)
        self.size: int = max(self.transformers.get_vocab().values()) + 1
        self.end_ids = checkpoint.end_ids | {self.transformers.eos_token_id} - {None}
        added = self.transformers.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        self._special = list(special.values())
        self.conventions = Conventions(
            str(self.transformers.chat_template or ""), self.transformers.response_template
        )
        markers = self.conventions.marker_tokens(self._special)
        shown = {number for number, text in special.items() if text in markers}
        self._hidden = {*special, *self.transformers.all_special_ids} - shown
        self._continues_prompt = not checkpoint.is_encoder_decoder
        # Encoding sets flags on the shared Rust tokenizer.
        self._lock = threading.Lock()
        self.piece = cache(self._find_piece)

    def __reduce__(self) -> tuple[Callable[..., "Tokenizer"], tuple[Checkpoint, bool]]:
        return _load_once, (self._checkpoint, self.thinking)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give the same ids to ordinary text."""
        probe = "The 12345 ferries' café,\n\n  déjà-vu… 渡し船 don't STOP!"
        special = set(self._special)
        vocabulary = {k: v for k, v in self.transformers.get_vocab().items() if k not in special}
        return digest(vocabulary, self.encode_texts([probe]))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.transformers.chat_template)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids of raw text, with no start or end token."""
        return self._encode(texts) if texts else []

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        """As `encode_texts`, with the offset in its text at which each token ends."""
        if not self.transformers.is_fast:
            raise InputError(
                f"The tokenizer of '{self.name}' cannot say where its tokens lie in a text. "
                "Give a model that has a tokenizer.json."
            )
        if not texts:
            return []
        encoded = self._encode_fully(texts, return_offsets_mapping=True)
        ends = ([end for _, end in spans] for spans in encoded["offset_mapping"])
        return list(zip(encoded["input_ids"], ends, strict=True))

    def start_ids(self, forced: bool = False) -> tuple[int, ...]:
        """What the tokenizer puts before a text; if `forced` and that is nothing, a start token."""
        opened, (bare,) = self.plain("a").ids, self.encode_texts(["a"])
        if (added := opened[: opened.index(bare[0])]) or not forced:
            return added
        # A model without a start token saw each document follow the end of another.
        own, declared = self.transformers, self._checkpoint.text_config.get("bos_token_id")
        for token in (own.bos_token_id, declared, own.eos_token_id):
            if isinstance(token, int):
                return (token,)
        raise InputError(f"The model '{self.name}' has no start or end token. Drop --start-token.")

    def plain(self, text: str) -> Prompt:
        """Raw text with the special tokens that the tokenizer adds by itself."""
        ids = self._encode([text], add_special=True)[0]
        # A tokenizer saved from training may close the text, and the model would begin another.
        if self._continues_prompt and ids[1:] and ids[-1] == self.transformers.eos_token_id:
            ids.pop()
        return Prompt(text, tuple(ids))

    def chat(self, message: Message) -> Prompt:
        """The message through the model's own template, which supplies any start token."""
        turns = message_turns(message)
        folded = message.system is not None and not self._has_system_role
        if folded:
            system, first, *rest = turns
            turns = ({**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest)
        text = self._render(turns)
        if any(token in turn["content"] for turn in turns for token in self._special):
            ids = self._encode_around_content(turns)
        else:
            ids = self._encode([text], read_special=True)[0]
        return Prompt(text, tuple(ids), turns, folded)

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), special: bool = False) -> str:
        """The text that `ids` add after the ids `after`, a leading space included."""
        # An anchor that starts inside a character would spoil the byte tokens that follow it.
        for length in range(_ANCHOR, 2 * _ANCHOR):
            anchor = after[-length:]
            before = self._decode(anchor, special)
            if not before.startswith(REPLACEMENT):
                break
        joined = self._decode([*anchor, *ids], special)
        return joined[len(before) :] if joined.startswith(before) else self._decode(ids, special)

    def decode_last(self, ids: Sequence[int], text: str, after: Sequence[int] = ()) -> str:
        """What `decode` gives, where `text` is what it gave without the last id."""
        if text and (piece := self.piece(ids[-1])) and self.piece(ids[-2]):
            return text + piece
        end = ids[-_ANCHOR - 1 :]
        before, now = (self._decode(own, False).lstrip(REPLACEMENT) for own in (end[:-1], end))
        whole = before.rstrip(REPLACEMENT)
        if whole and text.endswith(before) and now.startswith(whole):
            return text[: -len(before)] + now
        # A decoder may take back characters that it has shown, when their bytes turn out badly.
        return self.decode(ids, after)

    def is_byte(self, token: int) -> bool:
        """SentencePiece decodes a run of byte tokens as one, and a bad byte ruins all of it."""
        return bool(_BYTE_TOKEN.fullmatch(self.transformers.convert_ids_to_tokens(token) or ""))

    def starts(self, output: str) -> set[int]:
        return self.conventions.starts(output)

    def _find_piece(self, token: int) -> str:
        """The text that a plain token adds after any other plain one; for other tokens, "".

        Most tokens are plain. Those that show nothing, hold part of a character or change how their
        neighbours read are not.
        """
        letter, opening, further = self._letter
        text = self._decode([letter, token, letter, token], False)
        piece = text[len(opening) : (len(text) + len(opening) - len(further)) // 2]
        if not opening or text != opening + piece + further + piece or REPLACEMENT in piece:
            return ""
        return "" if len(piece) == 1 and self.is_byte(token) else piece

    @cached_property
    def _letter(self) -> tuple[int, str, str]:
        """A letter's token, its text at the start, and its text after itself."""
        token = self.encode_texts(["a"])[0][-1]
        once, twice = (self._decode([token] * count, False) for count in (1, 2))
        return token, once, twice[len(once) :]

    def _decode(self, ids: Sequence[int], special: bool) -> str:
        shown = [token for token in ids if special or token not in self._hidden]
        with self._lock:
            return str(self.transformers.decode(shown, clean_up_tokenization_spaces=False))

    def _encode(
        self, texts: Sequence[str], add_special: bool = False, read_special: bool = False
    ) -> list[list[int]]:
        return list(self._encode_fully(texts, add_special, read_special)["input_ids"])

    def _encode_fully(
        self,
        texts: Sequence[str],
        add_special: bool = False,
        read_special: bool = False,
        **options: bool,
    ) -> Any:
        with self._lock:
            return self.transformers(
                list(texts),
                add_special_tokens=add_special,
                split_special_tokens=not read_special,
                return_attention_mask=False,
                verbose=False,
                **options,
            )

    def _render(self, turns: Sequence[dict[str, str]]) -> str:
        if self._wants_parts:
            parts = ([{"type": "text", "text": turn["content"]}] for turn in turns)
            return self._apply([{**a, "content": b} for a, b in zip(turns, parts, strict=True)])
        return self._apply(turns)

    def _apply(self, turns: Sequence[dict[str, Any]]) -> str:
        return str(
            self.transformers.apply_chat_template(
                list(turns),
                tokenize=False,
                add_generation_prompt=True,
                # DeepSeek, Granite and Kimi have the second name for the switch.
                enable_thinking=self.thinking,
                thinking=self.thinking,
                strftime_now=_TEMPLATE_DATE.strftime,
            )
        )

    def _encode_around_content(self, turns: Sequence[dict[str, str]]) -> list[int]:
        slots = [{**turn, "content": _SLOT.format(index)} for index, turn in enumerate(turns)]
        ids: list[int] = []
        for index, piece in enumerate(_SLOTS.split(self._render(slots))):
            is_template = index % 2 == 0
            text = piece if is_template else turns[int(piece)]["content"]
            ids += self._encode([text], read_special=is_template)[0]
        return ids

    @cached_property
    def _wants_parts(self) -> bool:
        """Some multimodal templates read only a list of parts, and pass over a plain text."""
        from jinja2 import TemplateError

        marker = _SLOT.format(0)
        try:
            return marker not in self._apply([{"role": "user", "content": marker}])
        except TemplateError:
            return False

    @cached_property
    def _has_system_role(self) -> bool:
        """False for a template that rejects the role, and for one that silently drops it."""
        from jinja2 import TemplateError

        marker = _SLOT.format(0)
        try:
            return marker in self._render(message_turns(Message("Hello.", marker)))
        except TemplateError:
            return False


def message_turns(message: Message) -> tuple[dict[str, str], ...]:
    system = [] if message.system is None else [("system", message.system)]
    turns = [*system, *message.history, ("user", message.user)]
    return tuple({"role": role, "content": content} for role, content in turns)


def plain_text(message: Message) -> str:
    return "\n\n".join(turn["content"] for turn in message_turns(message))


def load_tokenizer(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    return Tokenizer(find_checkpoint(model, revision, trust_remote_code))


def _load_once(checkpoint: Checkpoint, thinking: bool) -> Tokenizer:
    """A method that holds a tokenizer is unpickled for every request that vLLM's workers get."""
    key = (checkpoint.name, checkpoint.revision, thinking)
    if key not in _LOADED:
        _LOADED[key] = Tokenizer(checkpoint, thinking)
    return _LOADED[key]


def _load(checkpoint: Checkpoint) -> Any:
    quiet_libraries()
    from transformers import AutoTokenizer

    source = checkpoint.tokenizer_source
    advice = "Save it beside the model with tokenizer.save_pretrained()."
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source.location, revision=source.pin, trust_remote_code=checkpoint.trust_remote_code
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "It comes with code of its own; if you trust that, pass --trust-remote-code."
        raise InputError(
            f"Cannot load the tokenizer of '{checkpoint.name}' ({whole_cause(error)}). {advice}"
        ) from None
    # Given no files, transformers makes up a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"The model '{checkpoint.name}' has no tokenizer files. {advice}")
    # A multimodal model may keep its template with its processor.
    if not tokenizer.chat_template and (file := source.find("chat_template.json")):
        tokenizer.chat_template = read_json(file).get("chat_template")
    return tokenizer
