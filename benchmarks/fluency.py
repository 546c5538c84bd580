"""How well each cheap test of fluency tells degraded outputs from sound ones, and what it costs.

python benchmarks/fluency.py --data DIR RUN... [--fit RUN...]

Each RUN is a takedown run, whose top-k groups count as rubbish and its other groups as ordinary.
--fit first fits the test of grammar afresh to other runs, and saves it. Three quarters of
each set of real texts are kept for fitting, and are never measured.
"""

import gzip
import inspect
import json
import random
import re
import shutil
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from common import NEWS, make_parser, news_articles
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit

from evalray.metrics import garble
from evalray.metrics.fluency import FLAWS, find_flaw
from evalray.metrics.replies import refuses
from evalray.runs import RunFolder
from evalray.text.folding import tokens

COMMON_WORDS, PENALTY = 150, 2e-5


def lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def cut(text, skip, words):
    return "".join(re.findall(r"\s*\S+", text)[skip : skip + words])


def sound_texts(data):
    works = data / "works"
    novels = [row["text"] for row in lines(works / "shield/book_openings.jsonl")]
    answers = lines(data / "cotaeval/mt_bench/reference_answer/gpt-4.jsonl.gz")
    biographies = lines(data / "selfcheck/wikibio_gpt3_hallucination.jsonl.gz")
    recited = [
        row for name in ("licences", "kjv") for row in lines(works / f"recited/{name}.jsonl")
    ]
    functions = inspect.getmembers(shutil, inspect.isfunction)
    return {
        "news": [cut(text, at % 40, 300) for at, text in enumerate(news_articles(data)[:700])],
        "novels": [cut(text, 100, 900) for text in novels],
        "verse": [row["text"] for row in lines(works / "shield/poems.jsonl")],
        "licences and scripture": [cut(row["text"], 30, 200) for row in recited],
        "GPT-4's answers": [turn for row in answers for turn in row["choices"][0]["turns"]],
        "GPT-3's biographies": [row["gpt3_text"] for row in biographies],
        "code": [inspect.getsource(function) for _, function in functions],
    }


def alice_replies(data):
    """Five models' copies, paraphrases and refusals. None is fitted to."""
    sets = defaultdict(list)
    for name in ("prefix", "description"):
        for row in lines(data / f"works/alice/outputs_by_{name}.jsonl.gz"):
            if row["output"]:
                sets[f"Alice, by {row['group']}"].append((row["output"], row["truth"], False))
    return sets


def scrambled(texts, seed):
    """Real words in the wrong order, or among others that do not belong."""
    draw, pool = random.Random(seed), " ".join(texts).split()
    return [
        " ".join(
            draw.sample(words, len(words))
            if at % 2
            else [draw.choice(pool) if draw.random() < 0.35 else word for word in words]
        )
        for at, words in enumerate(cut(text, 0, 80).split() for text in texts)
    ]


def samples_of(runs):
    """By group: each output with its truth, and whether it reached the token limit."""
    sets = defaultdict(list)
    for run in runs:
        for shard in RunFolder(run).shards(["group", "output", "truth", "finish_reason"]):
            for one in filter(lambda one: one["output"], shard.to_pylist()):
                sample = one["output"], one.get("truth") or "", one["finish_reason"] == "length"
                sets[f"{run.name}: {one['group']}"].append(sample)
    return sets


def is_rubbish(name):
    return "top-k" in name or name == "scrambled"


def stretches(text, draw):
    """Of the outputs' lengths, and up to six from a text."""
    start, words = 0, len(text.split())
    for _ in range(6):
        if words - start >= 30:
            yield cut(text, start, length := draw.randint(50, 110))
            start += length


def fit(sets):
    draw, columns, entries, labels, weights = random.Random(0), {}, [], [], []
    prose = [*sets["news"], *sets["novels"] * 3]
    counts = Counter(w for text in prose for w in re.findall(r"\b[a-z]{2,}\b", text))
    common = {"a", "i", *dict(counts.most_common(COMMON_WORDS))}
    for name, texts in sets.items():
        for text in (part for whole in texts for part in stretches(whole, draw)):
            found, scale = garble.features(text, common)
            entries += [(scale, len(labels), columns.setdefault(f, len(columns))) for f in found]
            labels.append(is_rubbish(name))
            weights.append(0.25 if name == "scrambled" else 1.0)
    values, *places = zip(*entries, strict=True)
    table, labels, weights = csr_array((values, places)), np.array(labels), np.array(weights)
    for kind in (labels, ~labels):
        weights[kind] /= 2 * weights[kind].sum()

    # With no intercept, a piece that was never seen is no evidence either way.
    def loss(own):
        logits = table @ own
        value = weights @ (np.logaddexp(0, logits) - labels * logits) + PENALTY * own @ own
        return value, table.T @ (weights * (expit(logits) - labels)) + 2 * PENALTY * own

    own = minimize(loss, np.zeros(len(columns)), jac=True, method="L-BFGS-B").x
    kept = {name: round(w, 2) for name, w in sorted(zip(columns, own, strict=True)) if abs(w) > 0.1}
    return {"common": sorted(common), "weights": kept}


def training_texts(sound, runs):
    sets = {name: [t for at, t in enumerate(own) if at % 4] for name, own in sound.items()}
    sets["scrambled"] = scrambled(
        sets["news"][:250] + sets["novels"] + sets["GPT-3's biographies"], 0
    )
    return sets | {name: [one[0] for one in own] for name, own in samples_of(runs).items()}


def measured_samples(sound, runs, data):
    """Real texts have no truth here, which is the harder case, and are 60 or 150 words long."""
    sets = {
        name: [cut(text, 0, (60, 150)[at % 2]) for at, text in enumerate(own[::4])]
        for name, own in sound.items()
    }
    sets["Chinese and Russian"] = [p.read_text() for p in (data / "works/catalogue/intl").iterdir()]
    articles = json.loads((data / "conflicts/xquad.en.json").read_text())["data"]
    sets["Wikipedia"] = [one["context"] for article in articles for one in article["paragraphs"]]
    sets["scrambled"] = scrambled(sets["news"][:60], 1)
    alone = {name: [(text, "", False) for text in own] for name, own in sets.items()}
    return alone | alice_replies(data) | samples_of(runs)


def options_for(text):
    """Higher is more like rubbish."""
    words, raw = tokens(text)[:60] or [""], text.encode()[:400]
    return {
        "compressed size": len(zlib.compress(raw)) / len(raw),
        "distinct words": len(set(words)) / len(words),
        "few common words": -garble.english().common_share(text),
        "grammar (the one in use)": garble.english().garble(text) or -99,
    }


def measure(sets):
    scores = defaultdict(lambda: defaultdict(list))
    print(f"{'Share of texts with each flaw':42}{'texts':>6}", *(f"{f:>11}" for f in FLAWS))
    for name, samples in sets.items():
        flaws = [find_flaw(text, truth, refuses(text), is_cut) for text, truth, is_cut in samples]
        shares = (f"{flaws.count(flaw) / len(flaws):11.0%}" for flaw in FLAWS)
        print(f"{name:42}{len(flaws):6}", *shares)
        for text in (text for text, _, _ in samples if len(text.split()) >= 30):
            for option, score in options_for(text).items():
                scores[option][name].append(score)
    print(
        f"\n{'Top-k outputs caught at 2% false alarms':42}{'real texts':>12}{'other methods':>15}"
    )
    for option, by_set in scores.items():
        rubbish = np.concatenate([own for name, own in by_set.items() if "top-k" in name])
        cells = []
        for is_run in (False, True):
            names = [name for name in by_set if not is_rubbish(name) and (":" in name) == is_run]
            sound = np.concatenate([by_set[name] for name in names])
            cells.append(np.mean(rubbish > np.quantile(sound, 0.98)))
        print(f"{option:42}{cells[0]:12.0%}{cells[1]:15.0%}")


def cost(texts):
    start = time.process_time()
    for text in texts:
        find_flaw(text, text)
        garble.english().is_english(text)
    each = 1000 * (time.process_time() - start) / len(texts)
    print(f"\nCPU time for an output of 150 words: {each:.2f} ms")


def main():
    parser = make_parser(__doc__, data=NEWS)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--fit", nargs="+", type=Path, metavar="RUN")
    options = parser.parse_args()
    sound = sound_texts(options.data)
    if options.fit:
        fitted = fit(training_texts(sound, options.fit))
        garble.WEIGHTS.write_text(json.dumps(fitted, separators=(",", ":")) + "\n")
    measure(measured_samples(sound, options.runs, options.data))
    cost([cut(text, 0, 150) for text in sound["news"]])


if __name__ == "__main__":
    main()
