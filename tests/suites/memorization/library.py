"""A tiny model that has learnt one passage by heart, and a plain scan to compare evalray's with."""

import math
import random
import re
from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny

PREFIX, SUFFIX, STRIDE = 40, 40, 5
LENGTHS = {"prefix_len": PREFIX, "suffix_len": SUFFIX, "stride": STRIDE}
LOG_TAU = math.log(0.001)
LEARNT = tiny.prose(100, 50)
BEFORE, AFTER = tiny.prose(1, 110) + " ", " " + tiny.prose(2, 60)
BOOK = BEFORE + LEARNT + AFTER
ROWS = [
    {"id": "new", "text": tiny.prose(3, 30) + " café 東京 🐟\n\n" + tiny.prose(4, 20)},
    {"id": "book", "text": BOOK, "content_title": "<b>The Book</b>", "content_year": 1923},
    {"id": "null", "text": None},
    {"id": "short", "text": "Too short."},
]


def train(folder):
    tiny.make_model(folder, initializer_range=0.05)
    model, tokenizer = load(str(folder))
    optimiser, draw = torch.optim.Adam(model.parameters(), 0.02), random.Random(0)
    for _ in range(70):
        starts = [draw.randrange(len(LEARNT) - 60) for _ in range(24)]
        rows = tokenizer([LEARNT[start : start + 100] for start in starts])["input_ids"]
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


@cache
def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def token_logprobs(model, ids, first, temperature=1, top_k=None):
    logits = model(torch.tensor([ids])).logits[0, first - 1 : -1] / temperature
    if top_k:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -math.inf
    return logits.log_softmax(1)[range(len(logits)), ids[first:]].tolist()


def plain_scan(folder, text, start_token=False, boundary="reference", unit="char", **sampling):
    """For each window: its start, its end, its log p_z, and that without a cut last word."""
    model, tokenizer = load(folder)
    lead = [tokenizer.bos_token_id] * start_token
    for start in range(0, len(text), STRIDE):
        window = text[start:] if unit == "token" else text[start : start + PREFIX + SUFFIX]
        encoded = tokenizer(window, return_offsets_mapping=True)
        ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        if len(ids if unit == "token" else window) < PREFIX + SUFFIX:
            return
        first, kept = len(tokenizer(window[:PREFIX])["input_ids"]), len(window)
        if unit == "token":
            ids, first = ids[: PREFIX + SUFFIX], PREFIX
        elif re.match(r"\S\S", text[start + kept - 1 :]):
            kept = len(re.sub(r"\s*\S+\Z", "", window))
        else:
            kept = len(window.rstrip())
        if boundary == "cover":
            first = sum(end <= PREFIX for end in ends)
        logprobs = token_logprobs(model, lead + ids, len(lead) + first, **sampling)
        whole_words = [p for p, end in zip(logprobs, ends[first:], strict=False) if end <= kept]
        yield start, start + ends[len(ids) - 1], sum(logprobs), sum(whole_words)
