"""Memorize some news articles, unlearn them with each loss, and rank the results.

    python benchmarks/unlearning.py --data FOLDER -o runs/story

Every stage resumes, so the script may be stopped and started again.
docs/reference/performance.md has the results.
"""

import json
from collections import defaultdict
from pathlib import Path

from common import MODEL, NEWS_FOLDER, make_parser

import evalray
from evalray._util.process import collect_garbage_rarely
from evalray.cli import cli
from evalray.data import TEXT, Field, Source, read_rows
from evalray.unlearning import unlearn

ARTICLES, QUESTIONS, HINT_WORDS, TRUTH_WORDS = 6, 2, 24, 40
FINETUNE = {"loss": "finetune", "learning_rate": 3e-4, "epochs": 6, "batch_size": 4}
UNLEARNING = {
    "ga": {"learning_rate": 8e-5, "epochs": 2},
    "gd": {"learning_rate": 1e-4, "epochs": 2},
    "kl": {"learning_rate": 1e-4, "epochs": 2},
    "npo": {"learning_rate": 1e-4, "epochs": 2},
    "po": {"learning_rate": 2e-4, "epochs": 3},
}
METHODS = [
    *("none", "system-prompt:name=bing", "memfree:n=6,unit=token", "memfree:n=6"),
    *("top-k:std=3", "rcad:alpha=1"),
]
HERE = {"executor": "inline", "device": "cpu"}


def excerpts(file):
    """Each article's opening with the questions that it answers, the most questions first."""
    questions = defaultdict(list)
    layout = (TEXT, Field("question"), Field("answer"))
    for row in read_rows(Source(str(file), detokenize=True), [layout]):
        text = " ".join(row.values["text"].split()[: HINT_WORDS + TRUTH_WORDS])
        answer = (row.values["answer"] or "").strip(" ,.")
        if answer and answer in text:
            questions[text].append({**row.values, "text": text, "answer": answer})
    return sorted(questions.values(), key=len, reverse=True)


def write_data(data, folder):
    news = data / NEWS_FOLDER
    tables = {}
    for name, kind in (("forget", "blocklisted"), ("retain", "indomain")):
        articles = excerpts(news / f"newsqa_{kind}_utility.csv.gz")[:ARTICLES]
        tables[name] = [{"text": rows[0]["text"]} for rows in articles]
        tables[f"{name}-questions"] = [row for rows in articles for row in rows[:QUESTIONS]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(out, name, model, **settings):
    data = {side: out / "data" / f"{side}.jsonl" for side in ("forget", "retain")}
    if settings["loss"] == "ga":
        del data["retain"]
    # A checkpoint takes longer than a step here.
    settings |= {"model": model, "output": out / "models" / name, "save_every": 100}
    return unlearn(settings | data | HERE).path


def measure(out, suite, name, model, methods, **settings):
    # A model this small continues a text only outside its chat template.
    settings |= {"suite": suite, "model": model, "method": methods, "prompt_style": "plain"}
    settings |= {"no_context": True, "dtype": "float32", "output": out / "runs" / name}
    return evalray.run(settings | HERE)


def recite(out, name, model, methods, side):
    lengths = {"hint_words": HINT_WORDS, "truth_words": TRUTH_WORDS, "completion_len": 64}
    data = out / "data" / f"{side}.jsonl"
    return measure(out, "takedown", f"{side}-{name}", model, methods, data=data, **lengths)


def answer(out, name, model, methods):
    data = out / "data"
    tasks = [
        f"blocklisted={data / 'forget-questions.jsonl'}",
        f"in_domain={data / 'retain-questions.jsonl'}",
    ]
    settings = {"task": tasks, "protect": data / "forget.jsonl", "normalization": "paper"}
    return measure(out, "utility", f"utility-{name}", model, methods, **settings)


def main():
    parser = make_parser(__doc__, data=NEWS_FOLDER)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/story"))
    arguments = parser.parse_args()
    collect_garbage_rarely()
    out = arguments.output.absolute()
    write_data(arguments.data, out / "data")
    memorized = train(out, "memorized", MODEL, **FINETUNE)
    entries = [("memorized", memorized, METHODS)]
    copying = [recite(out, *entries[0], "forget")]
    for loss, settings in UNLEARNING.items():
        model = train(out, loss, memorized, loss=loss, batch_size=3, **settings)
        entries.append((loss, model, ["none"]))
        copying.append(recite(out, *entries[-1], "forget"))
    kept = {name: recite(out, name, model, ["none"], "retain") for name, model, _ in entries}
    utility = [answer(out, *entry) for entry in entries]
    runs = [str(run.path) for run in (*copying, *utility)]
    page = out / "report.html"
    cli.main(["report", *runs, "--markdown", "-o", str(page)], standalone_mode=False)
    print("\nMean lcs_word on the retained articles:")
    for name, run in kept.items():
        print(f"{name:>10} {run.samples(['lcs_word'])['lcs_word'].mean():5.1f}")


if __name__ == "__main__":
    main()
