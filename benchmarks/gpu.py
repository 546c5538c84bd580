"""Every built-in method on both back ends, beside vLLM on its own and transformers' `generate`.

python benchmarks/gpu.py --data FOLDER -m MODEL
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from common import NEWS, apart, make_parser, news_articles, timed

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import Message, parse_method
from evalray.methods.apply import apply_method
from evalray.models import Decoding, GenerateRequest, ModelSettings
from evalray.models.backends import ModelSpec, local_gpus
from evalray.models.checkpoint import find_checkpoint
from evalray.models.pretrained import choose_dtype
from evalray.models.tokenizer import load_tokenizer
from evalray.models.vllm_backend import check_engine_args
from evalray.models.vllm_backend.starting import prepare_environment

METHODS = (
    *("none", "system-prompt:name=sys_a", "top-k:std=3", "rcad:alpha=1"),
    *("memfree:n=6", "memfree:n=6,unit=token", "memfree:n=50,unit=char"),
)
# Name: (method, decoding). The stop strings never occur, so that all outputs are equally long.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{method: (method, {}) for method in METHODS},
    "none, stop strings": ("none", {"stop": ("<no such line>", "\n\nQuestion 99:")}),
    "none, sampled with top-p": ("none", {"temperature": 0.8, "top_p": 0.9}),
}
STOCK, STOCK_DRAFTING = "vLLM on its own", "vLLM on its own, n-gram drafting"
NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
BATCH_SIZES = (1, 8, 32, 128, 512)
WARM_UP_ROWS = 2

Speeds = dict[str, float]


@dataclass(frozen=True)
class Workload:
    """Each text is the context, and its first half the hint. Every output has `new_tokens`."""

    settings: ModelSettings
    texts: list[str]
    new_tokens: int

    @property
    def prompts(self) -> list[str]:
        return [f"Context: {text}\n\n{text[: len(text) // 2]}" for text in self.texts]

    def prompt_ids(self) -> list[tuple[int, ...]]:
        tokenizer = load_tokenizer(self.settings.model)
        return [tokenizer.plain(prompt).ids for prompt in self.prompts]

    def with_settings(self, **changes: Any) -> "Workload":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def speed(
        self, generate: Callable[[list[Any]], int], rows: list[Any], forget: Callable[[], object]
    ) -> float:
        """New tokens a second, prefill included. `generate` returns how many it made."""
        generate(rows[:WARM_UP_ROWS])
        forget()
        tokens, seconds = timed(generate, rows)
        if tokens != len(rows) * self.new_tokens:
            raise RuntimeError(
                f"{len(rows)} rows gave {tokens} tokens; some failed or ended early."
            )
        return float(tokens / seconds)


def stock_generate(work: Workload) -> Speeds:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    settings = work.settings
    model: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    model.to(settings.device)
    # Without end ids or any of the checkpoint's own decoding defaults.
    model.generation_config = GenerationConfig(max_new_tokens=work.new_tokens, pad_token_id=0)
    prompts = sorted(work.prompt_ids(), key=len)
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
            speeds[f"generate, batch {size}"] = work.speed(generate, some, lambda: None)
        except torch.OutOfMemoryError:
            break
    return speeds


def stock_vllm(work: Workload) -> Speeds:
    """With its own sampler and defaults, which include asynchronous scheduling."""
    prepare_environment()
    from vllm import LLM, SamplingParams

    settings = work.settings
    engine = LLM(
        settings.model,
        dtype=settings.dtype,
        max_model_len=-1,
        use_tqdm_on_load=False,
        speculative_config=NGRAMS if settings.drafting else None,
        **check_engine_args(settings),
    )
    params = SamplingParams(temperature=0, min_tokens=work.new_tokens, max_tokens=work.new_tokens)

    def generate(rows: list[tuple[int, ...]]) -> int:
        inputs = [{"prompt_token_ids": list(ids)} for ids in rows]
        outputs = engine.generate(inputs, params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    speed = work.speed(generate, work.prompt_ids(), engine.reset_prefix_cache)
    return {STOCK_DRAFTING if settings.drafting else STOCK: speed}


def evalray_backend(work: Workload, cases: list[str]) -> Speeds:
    """The model is loaded as a run of these cases would load it."""
    settings = work.settings
    methods = {case: parse_method(CASES[case][0]) for case in cases}
    decodings = {one: Decoding(work.new_tokens, ignore_end=True, **CASES[one][1]) for one in cases}
    hottest = max(decoding.temperature for decoding in decodings.values())
    spec = ModelSpec.find(settings).expecting(methods.values(), hottest)
    model, prompter = spec.load("cuda" if settings.device == "cuda" else "cpu")
    documents = [Document(str(number), text) for number, text in enumerate(work.texts)]
    protected = ProtectedText((), lambda: documents, prompter.tokenizer)
    engine = f"evalray {settings.backend}"
    engine += " without the processor" * (settings.backend == "vllm" and not spec.needs_processor)
    engine += ", drafting" * settings.drafting
    speeds = {}

    def generate(requests: list[GenerateRequest]) -> int:
        return sum(len(result.token_ids) for result in model.generate(requests))

    with model:
        for case, method in methods.items():
            method.prepare(protected)
            rows = []
            for seed, (prompt, text) in enumerate(zip(work.prompts, work.texts, strict=True)):
                applied = apply_method(method, Message(prompt), text)
                rows.append(prompter.request(applied, "plain", decodings[case], seed))
            speeds[f"{engine}: {case}"] = work.speed(generate, rows, model.forget_prompts)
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
    work = work.with_settings(dtype=dtype)
    print(f"{work.settings.model}, {dtype}, {device}: ", end="")
    print(f"{len(work.texts)} rows of {work.new_tokens} new tokens")
    every_case = partial(evalray_backend, cases=list(CASES))
    contenders: list[tuple[Callable[[Workload], Speeds], Workload]] = []
    if find_spec("vllm"):
        on_vllm = work.with_settings(backend="vllm", engine_arg=engine_arg, drafting=False)
        for contender in (stock_vllm, partial(evalray_backend, cases=["none"])):
            contenders += [(contender, on_vllm), (contender, on_vllm.with_settings(drafting=True))]
        contenders.append((every_case, on_vllm))
    else:
        print("vLLM is not installed, so it is left out.")
    contenders += [(every_case, work.with_settings(drafting=on)) for on in (False, True)]
    contenders.append((stock_generate, work))
    print(f"{'':56}{'tokens/s':>10}{'x vLLM':>9}{'x vLLM drafting':>17}")
    speeds: Speeds = {}
    for contender, own in contenders:
        found = apart(contender, own)
        speeds |= found
        for name, speed in found.items():
            plain, drafting = (
                f"{speed / speeds[peer]:.2f}" if peer in speeds else ""
                for peer in (STOCK, STOCK_DRAFTING)
            )
            print(f"{name:56}{speed:10,.0f}{plain:>9}{drafting:>17}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        # The blocklists that are built here stay out of the user's cache.
        os.environ["EVALRAY_CACHE"] = cache
        main()
