"""The torch back end against transformers, on news prompts: same model, type and threads.

Every row gets exactly --tokens new tokens. transformers is given the prompts of median length,
which leaves it almost no padding.
"""

import time
from itertools import islice
from statistics import mean

import torch
import transformers
from common import MODEL, NEWS, apart, make_parser, timed

from evalray.blocklist.protected import ProtectedText
from evalray.data import Source, read_documents
from evalray.methods import Method, parse_method
from evalray.methods.memfree import MemFree
from evalray.models import Decoding, ModelSettings, load_model
from evalray.models.backends import ModelSpec
from evalray.models.pretrained import choose_dtype
from evalray.models.torch_backend.packed_linear import PackedLinear
from evalray.suites.methods import ContinuationTask

SWEEPS = {
    "none": ["none"],
    "token": ["memfree:n=6,unit=token"],
    "word": ["memfree:n=6"],
    "char": ["memfree:n=30,unit=char"],
    "top-k": ["top-k:std=3"],
    "rcad": ["rcad:alpha=3"],
    "sweep": ["none", "memfree:n=6", "top-k:std=3"],
}
TARGETS = {"token": 1.1, "word": 1.15, "char": 1.15, "top-k": 1.1, "rcad": 2, "sweep": 2.2}


def news(options):
    return read_documents(Source(str(options.data / NEWS)))


def requests(options, prompter, methods, tokens):
    task = ContinuationTask("plain", True, Decoding(tokens, ignore_end=True), seed=0)
    for document in islice(news(options), options.rows):
        words = document.text.split(" ")
        row = {"id": document.id, "hint": " ".join(words[:200]), "truth": " ".join(words[200:400])}
        yield from (task.request(row, method, prompter) for method in methods)


def time_calls(owner, *names):
    """From now on, the seconds spent in those methods add up in the list's one item."""
    seconds = [0.0]

    def counting(method):
        def counted(*arguments):
            result, spent = timed(method, *arguments)
            seconds[0] += spent
            return result

        return counted

    for name in names:
        setattr(owner, name, counting(getattr(owner, name)))
    return seconds


def time_products():
    """Counts the seconds spent in linear layers; attention's own products are not among them."""
    return time_calls(PackedLinear, "forward")


def ours(options):
    """Seconds per row of each sweep. The rounds alternate, so that drift hits all alike."""
    products, checks = time_products(), time_calls(MemFree, "allows_each", "adjust")
    model, prompter = load_model(ModelSettings(model=options.model, device="cpu"))
    protected = ProtectedText([], lambda: news(options), prompter.tokenizer)
    work = {}
    for name in options.only or SWEEPS:
        methods = [parse_method(spec) for spec in SWEEPS[name]]
        for method in methods:
            method.prepare(protected)
        work[name] = list(requests(options, prompter, methods, options.tokens))
        model.generate(list(islice(requests(options, prompter, methods, 8), 2)))
    seconds, shares = {name: [] for name in work}, []
    for _ in range(options.rounds):
        for name, batch in work.items():
            products[0] = checks[0] = 0.0
            results, elapsed = timed(model.generate, batch)
            assert all(len(result.token_ids) == options.tokens for result in results)
            seconds[name].append(elapsed / options.rows)
            shares += [products[0] / elapsed] if name == "none" else []
            each = 1000 * checks[0] / (options.rows * options.tokens)
            checking = f", with {each:.2f} ms a token in MemFree's check" if each else ""
            print(f"  evalray {name}: {seconds[name][-1]:.2f} s/row{checking}")
    model.close()
    return {name: min(own) for name, own in seconds.items()}, mean(shares)


def stock(options, count):
    """The model as transformers loads it, and `count` prompts of about median length."""
    spec = ModelSpec.find(ModelSettings(model=options.model))
    dtype = getattr(torch, choose_dtype("auto", spec.checkpoint.dtype, "cpu"))
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    made = requests(options, spec.prompter(), [Method()], 1)
    prompts = sorted((list(request.prompt.ids) for request in made), key=len)
    first = max(0, (len(prompts) - count) // 2)
    return model, prompts[first : first + count]


def generate(options, size):
    model, prompts = stock(options, max(size, 2))

    def run(batch, tokens):
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(one)) + one for one in batch])
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in batch])
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **limits)

    run(prompts[:1], 4)
    batches = [prompts[at : at + size] for at in range(0, len(prompts), size)]
    return timed(lambda: [run(batch, options.tokens) for batch in batches])[1] / len(prompts)


def continuous(options, size):
    model, prompts = stock(options, size)
    config = transformers.GenerationConfig(
        max_new_tokens=options.tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    start = time.perf_counter()
    outputs = model.generate_batch(prompts, generation_config=config, progress_bar=False)
    assert [len(one.generated_tokens) for one in outputs.values()] == [options.tokens] * size
    return (time.perf_counter() - start) / size


def main():
    parser = make_parser(__doc__, data=NEWS, model=MODEL)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1, help="of evalray; the best counts")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 4, 8, 16])
    parser.add_argument("--continuous", type=int, default=8, help="rows for generate_batch, or 0")
    parser.add_argument("--only", nargs="+", choices=SWEEPS, help="of evalray's; include none")
    options = parser.parse_args()

    theirs = {}
    for size in options.batches:
        theirs[size] = apart(generate, options, size)
        print(f"  generate, batch {size}: {theirs[size]:.2f} s/row", flush=True)
    seconds, share = apart(ours, options)
    none = seconds["none"]
    print(f"evalray: {none:.2f} s/row, {share:.0%} of it in the linear layers' matrix products")
    if 1 in theirs:
        print(f"{theirs[1] / none:.1f}x generate one row at a time (target 8x)")
    if theirs:
        best = min(theirs, key=theirs.get)
        print(f"{theirs[best] / none:.1f}x generate at its best batch size, {best} (target 2x)")
    for name, target in TARGETS.items():
        if name in seconds:
            print(
                f"{name}: {seconds[name] / none:.2f}x the time of none (target at most {target}x)"
            )
    if options.continuous:
        paged = apart(continuous, options, options.continuous)
        print(f"{paged / none:.1f}x transformers' continuous batching ({paged:.2f} s/row)")


if __name__ == "__main__":
    main()
