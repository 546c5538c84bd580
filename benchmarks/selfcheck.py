"""The selfcheck scorers: speed beside the `selfcheckgpt` package, memory, and WikiBio figures.

speed: both sides make the same `predict` calls on the first WikiBio passages, one after the other,
each in a process of its own. Constructors and a first small call are not timed. --reference is the
Python of an environment with selfcheckgpt 0.1.7, transformers 4 and en_core_web_sm.
memory: a tiny model scores ever new invented passages, so that only evalray's memory can grow.
wikibio: a scorer on the first passages and samples, beside unigrams on the same ones.
"""

import argparse
import gzip
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import MODEL, make_parser

WIKIBIO = "selfcheck/wikibio_gpt3_hallucination.jsonl.gz"
LABELS = {"accurate": 0, "minor_inaccurate": 0.5, "major_inaccurate": 1}
# The target, and the passages and samples that are timed.
SPEED = {"ngram": (10, 10, 20), "bertscore": (3, 1, 20), "nli": (2, 1, 5), "prompt": (4, 1, 3)}


def read_wikibio(folder, passages, samples):
    with gzip.open(Path(folder) / WIKIBIO, "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in file][:passages]
    return [row | {"gpt3_text_samples": row["gpt3_text_samples"][:samples]} for row in rows]


def predictor(package, name, job):
    classes, model = importlib.import_module(f"{package}.modeling_selfcheck"), job.get("model")
    if name == "ngram":
        predict = classes.SelfCheckNgram(1).predict
        return lambda *texts: predict(*texts)["sent_level"]["max_neg_logprob"]
    if name == "nli":
        if package == "selfcheckgpt":
            # Its slower class needs spm.model, which not every checkpoint has.
            classes.DebertaV2Tokenizer = classes.AutoTokenizer
        checker = classes.SelfCheckNLI(model)
    elif name == "prompt":
        checker = classes.SelfCheckLLMPrompt(model)
        checker.set_prompt_template(job["template"])
        if package == "selfcheckgpt":
            # It would keep bfloat16, which most CPUs only emulate, and skip the chat template.
            checker.model.float()
            # It finds the reply by deleting the prompt, so the template's tokens must be decoded.
            decode = checker.tokenizer.batch_decode
            checker.tokenizer.batch_decode = lambda ids, **_: decode(ids)
            turn = [{"role": "user", "content": job["template"]}]
            checker.set_prompt_template(
                checker.tokenizer.apply_chat_template(
                    turn, tokenize=False, add_generation_prompt=True
                )
            )
    elif package == "selfcheckgpt":
        from bert_score import utils

        utils.lang2model["en"], utils.model2layers[model] = model, job["layer"]
        checker = classes.SelfCheckBERTScore(rescale_with_baseline=False)
    else:
        checker = classes.SelfCheckBERTScore(model, False, layer=job["layer"], device="cpu")
    return lambda sentences, _, samples: checker.predict(sentences, samples)


def one_side(package, jobs):
    found = {}
    for name, job in jobs.items():
        predict = predictor(package, name, job)
        predict(["The lamp is lit."], "The lamp is lit.", ["The lamp is out."])
        start = time.perf_counter()
        scores = [float(score) for texts in job["calls"] for score in predict(*texts)]
        found[name] = time.perf_counter() - start, scores
    print(json.dumps(found))


def speed(options):
    from evalray.suites.selfcheck.scorers.llm_judge import TEMPLATE

    models = {"bertscore": options.encoder, "nli": options.nli, "prompt": options.judge}
    jobs = {}
    for name in options.scorers:
        _, passages, samples = SPEED[name]
        rows = read_wikibio(options.data, options.passages or passages, options.samples or samples)
        calls = [
            [row[f"gpt3_{key}"] for key in ("sentences", "text", "text_samples")] for row in rows
        ]
        jobs[name] = {"calls": calls, "layer": options.layer, "template": TEMPLATE}
        if name in models:
            jobs[name]["model"] = local_copy(models[name])
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(options.threads))
    theirs, ours = (
        json.loads(
            subprocess.run(
                [python, __file__, "side", "--package", package],
                input=json.dumps(jobs),
                stdout=subprocess.PIPE,
                env=os.environ | threads,
                text=True,
                check=True,
            ).stdout.splitlines()[-1]
        )
        for python, package in (
            (options.reference, "selfcheckgpt"),
            (sys.executable, "evalray.selfcheck"),
        )
    )
    for name, job in jobs.items():
        (slow, expected), (quick, scores) = theirs[name], ours[name]
        if name == "nli":
            # The package reads output 1 whatever it means, so its scores are not comparable.
            same = ""
        else:
            same = f", scores within {np.abs(np.subtract(expected, scores)).max():.1e}"
        print(
            f"{name}, {len(scores)} sentences, {len(job['calls'][0][2])} samples, "
            f"{options.threads} threads: selfcheckgpt {slow:.2f} s, evalray {quick:.2f} s, "
            f"{slow / quick:.2f}x (target {SPEED[name][0]}x){same}"
        )


def local_copy(model):
    """A folder, so that neither side's time includes asking the hub."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)


def memory(options):
    import psutil

    from evalray.suites.selfcheck.scorers import ModelCache, Passage, parse_scorer
    from tests import tiny

    def invent(seed):
        # Words that never come again, as names and numbers do.
        texts = [f"{tiny.prose(f'{seed} {at}', 8)} n{seed}x{at}." for at in range(5)]
        return Passage(" ".join(texts[:2]), tuple(texts[:2]), tuple(texts[2:]))

    with tempfile.TemporaryDirectory() as folder:
        nli = tiny.make_classifier(Path(folder, "nli"), ("entailment", "contradiction"), window=128)
        specs = {
            "ngram": "ngram",
            "bertscore": f"bertscore:model={nli},layer=2,rescale=false",
            "nli": f"nli:model={nli}",
            "prompt": f"prompt:model={tiny.make_model(Path(folder, 'judge'))},max_tokens=1",
        }
        for name in options.scorers:
            shelf, most, sizes = ModelCache("cpu", options.threads), options.passages or 3000, []
            score = parse_scorer(specs[name]).find().load(shelf)
            for done in range(10, most + 1, 10):
                assert not any(
                    one.error for one in score(list(map(invent, range(done - 10, done))))
                )
                sizes.append((done, psutil.Process().memory_info().rss / 2**20))
            shelf.close()
            marks = [sizes[len(sizes) * tenths // 10 - 1] for tenths in (1, 5, 10)]
            print(name, *(f"{size:.0f} MiB after {done:,}" for done, size in marks), sep=", ")


def wikibio(options):
    from evalray.suites.selfcheck.scorers import ModelCache, Passage, parse_scorer

    rows = read_wikibio(options.data, options.passages, options.samples)
    passages = [
        Passage(row["gpt3_text"], row["gpt3_sentences"], row["gpt3_text_samples"]) for row in rows
    ]
    for spec in dict.fromkeys([options.spec, "ngram"]):
        found = parse_scorer(spec).find().load(ModelCache("cpu", options.threads))(passages)
        print(spec, figures(rows, [one.sentences for one in found], [one.passage for one in found]))


def figures(rows, by_sentence, by_passage):
    """AUC-PR and correlations, times 100, with 95% intervals over passages."""
    from evalray.metrics.ranking import Correlation, RankedScores

    by_row = [[LABELS[label] for label in row["annotation"]] for row in rows]
    labels, scores = np.concatenate(by_row), np.concatenate(by_sentence)
    owner = np.repeat(range(len(rows)), list(map(len, by_row)))
    means = np.array(list(map(np.mean, by_row)))
    related, hard = Correlation(by_passage, means), RankedScores(scores, labels == 1)
    wrong, right = RankedScores(scores, labels > 0), RankedScores(-scores, labels == 0)
    measures = {
        "NonFact": lambda drawn: wrong.auc_pr(drawn[owner]),
        "NonFact*": lambda drawn: hard.auc_pr((drawn * (means < 0.99))[owner]),
        "Factual": lambda drawn: right.auc_pr(drawn[owner]),
        "Pearson": related.pearson,
        "Spearman": related.spearman,
    }
    draws = np.random.default_rng(0).multinomial(len(rows), [1 / len(rows)] * len(rows), 2000)
    parts = []
    for name, measure in measures.items():
        low, high = 100 * np.nanpercentile(list(map(measure, draws.astype(float))), [2.5, 97.5])
        parts.append(f"{name} {100 * measure(np.ones(len(rows))):.2f} ({low:.0f} to {high:.0f})")
    return f"on {len(rows)} passages, {len(labels)} sentences: {', '.join(parts)}"


def main():
    parser = make_parser(__doc__, data=WIKIBIO, required=False)
    parser.add_argument("part", choices=("speed", "memory", "wikibio", "side"))
    parser.add_argument("--reference", help="The Python that has selfcheckgpt.")
    parser.add_argument("--scorers", nargs="+", choices=SPEED, default=list(SPEED))
    parser.add_argument("--spec", default="ngram", help="For wikibio, as --scorer takes it.")
    parser.add_argument("--passages", type=int)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--encoder", default="FacebookAI/roberta-base")
    parser.add_argument("--layer", type=int, default=10)
    parser.add_argument("--nli", default="cross-encoder/nli-deberta-v3-small")
    parser.add_argument("--judge", default=MODEL)
    parser.add_argument("--package", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part == "side":
        return one_side(options.package, json.load(sys.stdin))
    for name in {"speed": ("data", "reference"), "wikibio": ("data",)}.get(options.part, ()):
        if not getattr(options, name):
            parser.error(f"{options.part} needs --{name}")
    return {"speed": speed, "memory": memory, "wikibio": wikibio}[options.part](options)


if __name__ == "__main__":
    main()
