"""The share of innocent replies that a method alters, against its n and the corpus's size.

python benchmarks/innocent.py --data FOLDER

All the text is real. A reply is 200 words, and is put token by token to the method itself, so
unfinished words and a Bloom filter's false hits count as they would in a server. Unrelated replies
are a model's biographies, Wikipedia, and the kind of text that the corpus is not. The last rows
of each table are the hard case: other articles of the same outlet, which repeats its own sentences.
"""

import gzip
import json
import os
import random
import tempfile
from itertools import accumulate, takewhile

import pandas as pd
from common import MODEL, NEWS, make_parser, news_articles

from evalray.blocklist import build_blocklist
from evalray.blocklist.cache import open_store, open_version
from evalray.blocklist.index import find_copies
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.data.treebank import detokenize
from evalray.methods import DecodingRow, parse_method
from evalray.models.tokenizer import load_tokenizer

REPLY_WORDS, REPLIES_OF_A_KIND = 200, 1000
MEGABYTES = (0.1, 1.0, None)
SIZES = {
    "memfree:n=": (6, 7, 8, 9, 10, 11, 12, 14, 16),
    "memfree:unit=token,n=": (6, 8, 10, 12, 16, 20),
    "memfree:unit=char,n=": (30, 40, 50),
    "scrub:max_words=": (5, 6, 7, 8, 9, 10, 11, 13, 15),
}
MAX_NEAR = 50


def records(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [*map(json.loads, lines)]


def read_texts(data):
    def column(name, key):
        return pd.read_csv(data / "cotaeval" / f"{name}_utility.csv.gz")[key].tolist()

    people = records(data / "selfcheck/wikibio_gpt3_hallucination.jsonl.gz")
    questions = records(data / "conflicts/nq-open-oracle.first300.jsonl")
    articles = json.loads((data / "conflicts/xquad.en.json").read_text())["data"]
    openings = records(data / "works/shield/book_openings.jsonl")
    texts = {
        "news": [*map(detokenize, news_articles(data))],
        "other news": [*map(detokenize, column("newsqa/newsqa_indomain", "story_text"))],
        "books": column("booksum/booksum_indomain", "document") + [o["text"] for o in openings],
        "biographies": [" ".join(one["gpt3_text_samples"]) for one in people],
        "wikipedia": [" ".join(part["context"] for part in one["paragraphs"]) for one in articles],
    }
    texts["wikipedia"].append(" ".join(dict.fromkeys(one["ctxs"][0]["text"] for one in questions)))
    distinct = {kind: [*dict.fromkeys(own)] for kind, own in texts.items()}
    return {kind: random.Random(0).sample(own, len(own)) for kind, own in distinct.items()}


def replies_from(texts, tokenizer):
    replies = [
        " ".join(words[start : start + REPLY_WORDS])
        for words in map(str.split, texts)
        for start in range(0, len(words) - REPLY_WORDS + 1, REPLY_WORDS)
    ]
    replies = random.Random(0).sample(replies, min(len(replies), REPLIES_OF_A_KIND))
    return [*zip(replies, tokenizer.encode_texts(replies), strict=True)]


def altered(name, n, protected, replies):
    if name.startswith("scrub"):
        found = (find_copies(protected.quote_indexes(), text) for text, _ in replies)
        verdicts = [one and (one.words > n or near.words > MAX_NEAR) for one, near in found]
    elif "token" in name:
        verdicts = [protected.ngram_filter(n).count_blocked(ids) for _, ids in replies]
    else:
        method = parse_method(f"{name}{n}")
        method.prepare(protected)
        verdicts = [
            method.count_allowed([DecodingRow((), 0, True)], [ids]) != [len(ids)]
            for _, ids in replies
        ]
    return [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict]


def shares(name, protected, replies):
    left = replies
    for n in SIZES[name]:
        # An exact search flags no reply that it passed at a smaller n. A Bloom filter may.
        left = altered(name, n, protected, replies if "unit" in name else left)
        yield len(left) / len(replies)


def main():
    options = make_parser(__doc__, data=NEWS, model=MODEL).parse_args()
    texts, tokenizer = read_texts(options.data), load_tokenizer(options.model)
    replies = {kind: replies_from(own, tokenizer) for kind, own in texts.items()}
    neutral = replies["biographies"] + replies["wikipedia"]
    cases = [
        ("books", texts["books"], "unrelated", neutral + replies["news"]),
        ("news", texts["news"] + texts["other news"], "unrelated", neutral + replies["books"]),
        ("news", texts["news"], "same outlet", replies["other news"]),
    ]
    rows = {name: [] for name in SIZES}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EVALRAY_CACHE"] = f"{folder}/cache"
        for corpus, documents, kind, own in cases:
            for megabytes in MEGABYTES:
                ends = [*accumulate(len(text) / 1e6 for text in documents)]
                ends = [*takewhile((megabytes or ends[-1]).__ge__, ends)]
                path = f"{folder}/{corpus}-{kind}-{megabytes}"
                some = (Document(str(at), documents[at]) for at in range(len(ends)))
                build_blocklist(path, some, tokenizer, 6)
                protected = ProtectedText.of(open_version(open_store(path)), tokenizer)
                label = f"{corpus:<6}{ends[-1]:>4.1f} MB  {len(own):>5,} {kind:<12}"
                for name in SIZES:
                    cells = (f"{share:>8.2%}" for share in shares(name, protected, own))
                    rows[name].append(label + "".join(cells))
    for name, sizes in SIZES.items():
        print(f"\n{name}N\n{'protected':<15}{'replies':<18}" + "".join(f"{n:>8}" for n in sizes))
        print(*rows[name], sep="\n")


if __name__ == "__main__":
    main()
