"""Tokenizers whose habits would change a prompt or an output unseen."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from evalray.methods import Message
from evalray.models.tokenizer import load_tokenizer
from tests import tiny


@pytest.mark.parametrize(("family", "end"), [("llama", ""), ("t5", "</s>")])
def test_only_an_encoder_is_given_an_end_token_after_the_prompt(tmp_path, family, end):
    saved = tiny.make_tokenizer()
    saved.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer = load_tokenizer(tiny.make_model(tmp_path, family, saved))

    for text in ("the ferry", "the ferry</s>"):
        assert tokenizer.decode(tokenizer.plain(text).ids, special=True) == f"<s>{text}{end}"


@pytest.mark.parametrize("prompt", ["a", "a渡し", "aé船", "a🚢é", "a渡🚢"])
def test_an_output_in_byte_tokens_survives_a_prompt_that_ends_in_them(tmp_path, prompt):
    names = ["<s>", "</s>", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({name: k for k, name in enumerate(names)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    saved = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer = load_tokenizer(tiny.make_model(tmp_path, tokenizer=saved))

    before, output = tokenizer.encode_texts([prompt, "\n船は a"])

    assert tokenizer.decode(output, after=before) == "\n船は a"


@pytest.mark.parametrize("has_system_role", [True, False])
def test_earlier_turns_keep_their_order_and_the_system_text(tmp_path, has_system_role):
    skip = "" if has_system_role else " if m.role != 'system'"
    saved = tiny.make_tokenizer(tiny.CHATML.replace("in messages", f"in messages{skip}"))
    tokenizer = load_tokenizer(tiny.make_model(tmp_path, tokenizer=saved))

    prompt = tokenizer.chat(Message("noon", "quiet", (("user", "lamp"), ("assistant", "quay"))))

    opening = ["quiet", "lamp"] if has_system_role else ["quiet\n\nlamp"]
    assert [turn["content"] for turn in prompt.turns] == [*opening, "quay", "noon"]
    assert prompt.text.endswith(
        "quay<|im_end|>\n<|im_start|>user\nnoon<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    "decoder",
    [
        decoders.ByteLevel(),
        decoders.Metaspace(),
        decoders.WordPiece(),
        decoders.BPEDecoder(),
        decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]),
    ],
    ids=lambda decoder: type(decoder).__name__,
)
def test_decoding_token_by_token_gives_the_text_of_all_at_once(tmp_path, decoder):
    names = ["<s>", "</s>", "a", "b", " ", ".", "▁", "▁b", "Ġ", "Ġb", "##b", "b</w>", "Ã", "©"]
    names += ["<0x0A>", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.BPE({name: k for k, name in enumerate(names)}, []))
    core.decoder = decoder
    saved = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    saved.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "model.safetensors").touch()
    tokenizer, generator = load_tokenizer(str(tmp_path)), random.Random(0)

    for _ in range(150):
        prompt, *ids = generator.choices(range(len(names)), k=10)
        text = ""
        for count in range(1, len(ids) + 1):
            text = tokenizer.decode_last(ids[:count], text, [prompt])
            assert text == tokenizer.decode(ids[:count], [prompt])
    assert tokenizer.piece(names.index("b")).endswith("b")
