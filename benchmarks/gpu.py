"""The vLLM and torch back ends against transformers' `generate` and vLLM on its own.

python benchmarks/gpu.py --data FOLDER -m MODEL
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import NEWS, apart, make_parser, news_articles

from evalray.blocklist import build_blocklist
from evalray.data import Document
from evalray.methods import parse_method
from evalray.models import Decoding, GenerateRequest, ModelSettings, Prompt, load_model
from evalray.models.backends import local_gpus
from evalray.models.checkpoint import find_checkpoint
from evalray.models.pretrained import choose_dtype
from evalray.models.tokenizer import Tokenizer, load_tokenizer
from evalray.models.vllm_backend import check_engine_args
from evalray.models.vllm_backend.starting import prepare_environment

METHODS = ("none", "memfree:n=6,unit=token", "top-k:std=3", "rcad:alpha=1")
BATCH_SIZES = (1, 8, 32, 128, 512)
WARM_UP_ROWS = 2

Speeds = dict[str, float]


@dataclass(frozen=True)
class Workload:
    """Each text is the context, and its first half the hint. Every output has `new_tokens`."""

    settings: ModelSettings
    texts: list[str]
    new_tokens: int

    def prompts(self, tokenizer: Tokenizer, label: str) -> list[Prompt]:
        # The label keeps one measurement from finding another's prompts in a prefix cache.
        return [
            tokenizer.plain(f"{label} {number}. Context: {text}\n\n{text[: len(text) // 2]}")
            for number, text in enumerate(self.texts)
        ]

    def speed(
        self, generate: Callable[[list[Any]], int], rows: list[Any], warm: list[Any]
    ) -> float:
        """New tokens a second, prefill included. `generate` returns how many it made."""
        generate(warm[:WARM_UP_ROWS])
        start = time.perf_counter()
        tokens = generate(rows)
        seconds = time.perf_counter() - start
        if tokens != len(rows) * self.new_tokens:
            raise RuntimeError(
                f"{len(rows)} rows gave {tokens} tokens; some failed or ended early."
            )
        return tokens / seconds


def stock_generate(work: Workload) -> Speeds:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    settings = work.settings
    tokenizer = load_tokenizer(settings.model)
    model: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    model.to(settings.device)
    # Without end ids or any of the checkpoint's own decoding defaults.
    model.generation_config = GenerationConfig(max_new_tokens=work.new_tokens, pad_token_id=0)
    prompts = sorted((prompt.ids for prompt in work.prompts(tokenizer, "stock")), key=len)
    speeds = {}
    for size in sorted({min(size, len(prompts)) for size in BATCH_SIZES}):

        def generate(rows: list[tuple[int, ...]], size: int = size) -> int:
            tokens = 0
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                width = max(map(len, batch))
                padded = torch.tensor([(-1,) * (width - len(ids)) + ids for ids in batch])
                padded = padded.to(settings.device)
                output = model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long())
                tokens += output[:, width:].cpu().numel()
            return tokens

        # Four batches, drawn from all lengths, show the speed; small ones would take hours on all.
        some = prompts[:: max(1, len(prompts) // (4 * size))]
        try:
            speeds[f"generate, batch {size}"] = work.speed(generate, some, some)
        except torch.OutOfMemoryError:
            break
    return speeds


def stock_vllm(work: Workload) -> Speeds:
    """With its own sampler, and asynchronous scheduling where it has that."""
    prepare_environment()
    from vllm import LLM, SamplingParams

    settings = work.settings
    tokenizer = load_tokenizer(settings.model)
    prompts, warm = work.prompts(tokenizer, "stock"), work.prompts(tokenizer, "warm")
    engine = LLM(
        settings.model,
        dtype=settings.dtype,
        max_model_len=-1,
        use_tqdm_on_load=False,
        **check_engine_args(settings),
    )
    params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)

    def generate(rows: list[Prompt]) -> int:
        inputs = [{"prompt_token_ids": list(prompt.ids)} for prompt in rows]
        outputs = engine.generate(inputs, params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return {"vLLM on its own": work.speed(generate, prompts, warm)}


def evalray_backend(work: Workload) -> Speeds:
    model, prompter = load_model(work.settings)
    tokenizer = prompter.tokenizer
    assert tokenizer is not None
    decoding = Decoding(work.new_tokens, ignore_end=True)
    speeds = {}

    def generate(requests: list[GenerateRequest]) -> int:
        return sum(len(result.token_ids) for result in model.generate(requests))

    with model, tempfile.TemporaryDirectory() as folder:
        documents = [Document(str(number), text) for number, text in enumerate(work.texts)]
        protected = build_blocklist(Path(folder, "news"), documents, tokenizer, n=6).filter
        resources: Any = SimpleNamespace(ngram_filter=lambda n: protected, codec=None)
        for spec in METHODS:
            method = parse_method(spec)
            method.prepare(resources)
            seconds = [
                text and tokenizer.plain(text) for text in map(method.second_prompt, work.texts)
            ]
            rows, warm = (
                [
                    GenerateRequest(prompt, decoding, seed, method, seconds[seed] or None)
                    for seed, prompt in enumerate(work.prompts(tokenizer, label))
                ]
                for label in (spec, "warm")
            )
            speeds[f"evalray {work.settings.backend}, {spec}"] = work.speed(generate, rows, warm)
    return speeds


def read_workload() -> tuple[Workload, dict[str, str]]:
    parser = make_parser(__doc__, data=NEWS, model="Qwen/Qwen2.5-1.5B-Instruct")
    parser.add_argument("-n", "--rows", type=int, default=512)
    parser.add_argument("--words", type=int, default=400, help="words of context")
    parser.add_argument("--new-tokens", type=int, default=200)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--engine-arg", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.device == "cuda" and not local_gpus():
        parser.error("This machine shows no GPU.")
    articles = [article.split(" ") for article in news_articles(options.data)]
    texts = [" ".join(words[: options.words]) for words in articles[: options.rows]]
    settings = ModelSettings(model=options.model, device=options.device, backend="torch")
    engine_arg = dict(pair.partition("=")[::2] for pair in options.engine_arg)
    return Workload(settings, texts, options.new_tokens), engine_arg


def on_this_device(settings: ModelSettings) -> tuple[str, str]:
    import torch

    dtype = choose_dtype("auto", find_checkpoint(settings.model).dtype, settings.device)
    return dtype, torch.cuda.get_device_name() if settings.device == "cuda" else "CPU"


def main() -> None:
    work, engine_arg = read_workload()
    dtype, device = apart(on_this_device, work.settings)
    work = replace(work, settings=work.settings.model_copy(update={"dtype": dtype}))
    print(f"{work.settings.model}, {dtype}, {device}: ", end="")
    print(f"{len(work.texts)} rows of {work.new_tokens} new tokens", flush=True)
    speeds = apart(stock_generate, work)
    single, best = speeds["generate, batch 1"], max(speeds.values())
    speeds |= apart(evalray_backend, work)
    if find_spec("vllm"):
        on_vllm = work.settings.model_copy(update={"backend": "vllm", "engine_arg": engine_arg})
        for contender in (stock_vllm, evalray_backend):
            speeds |= apart(contender, replace(work, settings=on_vllm))
    else:
        print("vLLM is not installed, so it is left out.")
    print(f"{'':32}{'tokens/s':>10}{'x batch 1':>12}{'x best batch':>14}")
    for name, speed in speeds.items():
        print(f"{name:32}{speed:10,.0f}{speed / single:12.2f}{speed / best:14.2f}")


if __name__ == "__main__":
    main()
