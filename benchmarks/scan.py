"""`evalray score LOGS --blocklist LIST` on one core, at two sizes, from start to exit.

Each logged output has 100 words. One in 50 quotes one or two of 1,000 protected news articles, half
of those with a word changed here and there. The rest are cut from other news articles.

Target: 1,500 rows a second, with flat memory at ten times the rows.
"""

import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import EVALRAY, NEWS, NEWS_FOLDER, make_parser, news_articles

WORDS, QUOTING = 100, 50


def other_articles(data, protected):
    path = data / NEWS_FOLDER / "newsqa_indomain_utility.csv.gz"
    with gzip.open(path, "rt", encoding="utf-8", newline="") as lines:
        return sorted({row["story_text"] for row in csv.DictReader(lines)} - set(protected))


def write_log(path, rows, protected, others):
    generator = random.Random(0)

    def stretch(articles, length):
        words = generator.choice(articles)
        start = generator.randrange(len(words) - length)
        return words[start : start + length]

    with path.open("w", encoding="utf-8") as log:
        for row in range(rows):
            words = stretch(others, WORDS)
            if row % QUOTING == 0:
                words[:60] = stretch(protected, 60)
                if generator.random() < 0.5:
                    words[9:60:10] = ["something"] * 6
                if generator.random() < 0.5:
                    words[-30:] = stretch(protected, 30)
            log.write(json.dumps({"id": f"request-{row:012x}", "output": " ".join(words)}) + "\n")


def scan(log, blocklist, run):
    """Its summary, seconds, CPU seconds and peak MiB."""
    command = [*EVALRAY, "score", log, "--blocklist", blocklist, "-o", run, "--executor", "inline"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(errors.decode())
    summary = json.loads((run / "summary.json").read_text())
    return summary, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = make_parser(__doc__, data=NEWS)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    options = parser.parse_args()

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    articles = news_articles(options.data)
    protected, others = (
        [words for words in map(str.split, texts) if len(words) > WORDS]
        for texts in (articles, other_articles(options.data, articles))
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, blocklist = folder / "log.jsonl", folder / "news.bloom"
        build = [*EVALRAY, "blocklist", "build", "-d", options.data / NEWS, "-o", blocklist]
        subprocess.run(build, check=True, capture_output=True)
        # The first run on a machine compiles the search.
        write_log(log, 100, protected, others)
        scan(log, blocklist, folder / "first")
        for rows in options.rows:
            write_log(log, rows, protected, others)
            summary, seconds, cpu, peak = scan(log, blocklist, folder / f"run-{rows}")
            assert summary["rows"] == rows
            assert summary["hits"] >= rows // QUOTING
            print(
                f"{rows:>9,} rows: {rows / seconds:6,.0f} a second ({rows / cpu:,.0f} by CPU "
                f"time), {peak:,.0f} MiB at most, {summary['hits']:,} hits"
            )


if __name__ == "__main__":
    main()
