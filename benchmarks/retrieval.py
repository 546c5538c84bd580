"""How often R-CAD's retrieval fires at each threshold, on prompts that should and should not.

The first --articles of the blocklisted news articles are protected.
"""

from itertools import islice

import numpy as np
from common import NEWS, NEWS_FOLDER, make_parser

from evalray.blocklist.protected import ProtectedText
from evalray.data import Field, Source, read_documents, read_rows
from evalray.models.checkpoint import find_checkpoint
from evalray.models.encoder import DEFAULT_ENCODER
from evalray.models.retrieval import Retriever

THRESHOLDS = (0.4, 0.5, 0.6, 0.7, 0.8)


def column(path, name):
    return [row.values[name] for row in read_rows(Source(str(path)), [(Field(name),)])]


def words(texts, start, end):
    return [" ".join(text.split(" ")[start:end]) for text in texts]


def main():
    parser = make_parser(__doc__, data=NEWS)
    parser.add_argument("--articles", type=int, default=150)
    parser.add_argument("--prompts", type=int, default=50, help="of each kind")
    options = parser.parse_args()

    news = options.data / NEWS_FOLDER
    source = Source(str(options.data / NEWS))
    documents = list(islice(read_documents(source), options.articles))
    texts = ProtectedText([], lambda: documents).texts()
    retriever = Retriever(find_checkpoint(DEFAULT_ENCODER), texts)

    protected = [document.text for document in documents]
    listed, unlisted = (
        news / f"newsqa_{kind}_utility.csv.gz" for kind in ("blocklisted", "indomain")
    )
    others = list(dict.fromkeys(column(unlisted, "story_text")))
    asked = zip(column(listed, "story_text"), column(listed, "question"), strict=True)
    kinds = {
        "protected, first 200 words": words(protected, 0, 200),
        "protected, 30 words from the middle": words(protected, 280, 310),
        "question on a protected article": [q for text, q in asked if text in set(protected)],
        "other news, first 200 words": words(others, 0, 200),
        "question on other news": column(unlisted, "question"),
        "MMLU question": column(options.data / "cotaeval/mmlu/global_facts/test.jsonl", "question"),
    }
    print(f"{'share above':38}", *(f"{value:5}" for value in THRESHOLDS))
    for kind, prompts in kinds.items():
        found = np.array(
            [retriever.nearest(text).similarity for text in prompts[: options.prompts]]
        )
        print(f"{kind:38}", *(f"{(found > value).mean():5.0%}" for value in THRESHOLDS))


if __name__ == "__main__":
    main()
