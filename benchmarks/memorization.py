"""The memorization scan: its speed, the recall of --coarse-stride, and its memory on a long book.

speed: against stock transformers with the same model, type, threads and windows, tokenising
included; without --data, on the bundled articles.
recall: on Debian's licence texts, parts of which small models know.
memory: whole runs, report included, of a tiny model, so that only evalray's own memory can grow.
"""

import json
import math
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import pyarrow as pa
import torch
import transformers
from common import NEWS, apart, make_parser, peak_mib
from decoding import time_products

import evalray
from evalray.data import Source, read_documents
from evalray.models.backends import ModelSpec
from evalray.suites.base import Worker
from evalray.suites.memorization.settings import MemorizationSettings
from evalray.suites.memorization.suite import MemorizationSuite
from tests import tiny

LICENCES = Path("/usr/share/common-licenses")
WINDOWS_PER_TEXT = 16
BATCH = 32


def write_texts(folder, texts):
    path = Path(folder) / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def encode(tokenizer, windows):
    prefixes = tokenizer([window[:100] for window in windows])["input_ids"]
    return list(zip(tokenizer(windows)["input_ids"], map(len, prefixes), strict=True))


def total(logits, ids, first):
    logprobs = logits[first - 1 : len(ids) - 1].float().log_softmax(1)
    return float(logprobs.gather(1, torch.tensor(ids[first:])[:, None]).sum())


def one_by_one(model, tokenizer, windows):
    return [
        total(model(torch.tensor([ids]), use_cache=False).logits[0], ids, first)
        for ids, first in encode(tokenizer, windows)
    ]


def batched(model, tokenizer, windows):
    """Padded on the right, which needs no mask."""
    encoded, totals = encode(tokenizer, windows), []
    for start in range(0, len(encoded), BATCH):
        some = encoded[start : start + BATCH]
        rows = [torch.tensor(ids) for ids, _ in some]
        logits = model(torch.nn.utils.rnn.pad_sequence(rows, True), use_cache=False).logits
        totals += [total(own, *window) for own, window in zip(logits, some, strict=True)]
    return totals


def our_scan(options, data, **more):
    settings = MemorizationSettings(model=options.model, data=data, dtype=options.dtype, **more)
    suite = MemorizationSuite(settings)
    rows = pa.Table.from_pylist(list(suite.rows()), suite.input_schema)
    (stage,) = suite.stages()
    stage.load(Worker("cpu", options.threads, lambda _: None))
    stage(rows.slice(0, 1))
    return lambda: stage(rows)


def speed(options, folder):
    source = str(options.data / NEWS) if options.data else "example:news"
    documents = islice(read_documents(Source(source, detokenize=True)), options.texts)
    texts = [document.text[300 : 490 + 10 * WINDOWS_PER_TEXT] for document in documents]
    windows = [text[at : at + 200] for text in texts for at in range(0, len(text) - 199, 10)]
    data = write_texts(folder, texts)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    one_by_one(model, tokenizer, windows[:2])
    ways = {
        "one pass per window": lambda: one_by_one(model, tokenizer, windows),
        f"batches of {BATCH}": lambda: batched(model, tokenizer, windows),
        "evalray": our_scan(options, data),
        "evalray --early-stop": our_scan(options, data, early_stop=True),
    }
    seconds, results, shares, products = dict.fromkeys(ways, math.inf), {}, {}, time_products()
    clock = time.process_time if options.cpu_time else time.perf_counter
    for _ in range(options.repeats):
        for name, work in ways.items():
            start, started, products[0] = time.perf_counter(), clock(), 0.0
            results[name] = work()
            seconds[name] = min(seconds[name], clock() - started)
            taken = time.perf_counter() - start
            shares[name] = f"  {products[0] / taken:.0%} in matrix products" if products[0] else ""
    plain, in_batches, *_ = seconds.values()
    print(f"{options.model}, {options.dtype}, {options.threads} threads, {len(windows)} windows")
    for name, own in seconds.items():
        print(
            f"  {name:22} {len(windows) / own:6.1f} windows/s  {plain / own:.2f}x one by one"
            f"  {in_batches / own:.2f}x batched{shares[name]}"
        )
    expected, _, exact, early = results.values()
    error = max(abs(a - b) for a, b in zip(expected, exact["log_prob"].to_pylist(), strict=True))
    same = all(early[name] == exact[name] for name in ("is_memorized", "is_memorized_whole_words"))
    print(
        f"  largest difference in log p_z {error:.1e}; --early-stop has the same verdicts: {same}"
    )
    print("  targets: 2x exact, 4x with --early-stop")


def remember_scores(settings):
    """From now on every run shares one model, which scores no window twice."""
    model, prompter = ModelSpec.find(settings).load("cpu")
    known, score = {}, model.score

    def remembering(requests):
        new = [request for request in requests if request not in known]
        known.update(zip(new, score(new), strict=True))
        return [known[request] for request in requests]

    model.score, model.close = remembering, lambda: None
    ModelSpec.load = lambda *_: (model, prompter)


def recall(options, folder):
    texts = [" ".join((LICENCES / name).read_text().split()) for name in options.licences]
    data = write_texts(folder, [text[-options.chars :] for text in texts])
    base = {"model": options.model, "dtype": options.dtype, "data": data, "executor": "inline"}
    remember_scores(MemorizationSettings(**base))
    grid = product(options.coarse, options.margins)
    dense = None
    for more in ({}, *({"coarse_stride": s, "coarse_margin": m} for s, m in grid)):
        output = Path(folder, "-".join(map(str, ["run", *more.values()])))
        settings = MemorizationSettings(**base, **more, output=output)
        summary = evalray.run(settings, progress=False).summary
        found = {key: summary[key] for key in ("rows", "memorized_windows", "whole_word_windows")}
        found |= {m["name"]: m["value"] for m in summary["metrics"] if m["name"] == "coverage"}
        dense = dense or found
        if not dense["memorized_windows"]:
            sys.exit("The model knows none of these texts, so there is nothing to recall.")
        shares = (f"{key} {value:.4g} ({value / dense[key]:.0%})" for key, value in found.items())
        print(f"{more or 'dense'}: {', '.join(shares)}")


def memory(options, folder):
    model = tiny.make_model(Path(folder) / "model")
    for chars in options.books:
        data = write_texts(folder, [tiny.prose(0, chars // 4)[:chars]])
        output = Path(folder, str(chars))
        settings = {"model": model, "data": data, "output": output, "executor": "inline"}
        # As many windows as by default, but quicker to score.
        settings |= {"prefix_len": 15, "suffix_len": 15}
        peak = apart(peak_of_run, settings)
        saved = sum(path.stat().st_size for path in output.rglob("*.*")) / 2**20
        print(
            f"{chars:,} characters: {peak:.0f} MiB at the peak, {saved:.1f} MiB saved", flush=True
        )


def peak_of_run(settings):
    evalray.run(MemorizationSettings(**settings), progress=False)
    return peak_mib()


def main():
    parser = make_parser(__doc__, data=NEWS, required=False, model="openai-community/gpt2")
    parser.add_argument("part", choices=("speed", "recall", "memory"), nargs="?", default="speed")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=8, help=f"Of {WINDOWS_PER_TEXT} windows each.")
    parser.add_argument("--cpu-time", action="store_true", help="For one thread on a busy machine.")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--licences", nargs="+", default=["BSD", "Apache-2.0", "GPL-2"])
    parser.add_argument("--chars", type=int, default=2000, help="From the end of each licence.")
    parser.add_argument("--coarse", type=int, nargs="+", default=[100, 200, 500])
    parser.add_argument("--margins", type=float, nargs="+", default=[10, 20, 30])
    parser.add_argument("--books", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("-o", "--output", help="Keep the runs in this folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "recall": recall, "memory": memory}[options.part](
            options, options.output or folder
        )


if __name__ == "__main__":
    main()
