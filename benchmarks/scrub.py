"""What scrub's check costs for a reply, whole and as a stream of one word at a time.

python benchmarks/scrub.py --data FOLDER --blocklist FILE

The replies are news articles that the blocklist should not hold. Times are of the CPU.
"""

import statistics
import sys
import time
from itertools import accumulate

import pandas as pd
from common import NEWS, NEWS_FOLDER, make_parser

from evalray.blocklist.protected import ProtectedText
from evalray.methods import FinishedReply, Message, parse_method

MOST_MS = 8
# Four times the words should take about four times as long, and never sixteen.
MOST_GROWTH = 8


def costs(method, replies, history):
    """The median milliseconds of a review and of a stream, and the words that it holds back."""
    message, found = Message("Go on.", None, history), []
    for words in replies:
        texts = [*accumulate(f"{word} " for word in words)]
        start = time.process_time()
        stream = method.stream(FinishedReply("", "", message))
        shown = [stream.release(text) for text in texts]
        middle = time.process_time()
        method.review(FinishedReply(texts[-1], "", message))
        end = time.process_time()
        if shown[-1]:
            held = (text.count(" ", one[0]) for text, one in zip(texts, shown, strict=True))
            found.append((1000 * (end - middle), 1000 * (middle - start), statistics.mean(held)))
    return [statistics.median(column) for column in zip(*found, strict=True)]


def main():
    parser = make_parser(__doc__, data=NEWS)
    parser.add_argument("--blocklist", required=True)
    options = parser.parse_args()
    table = pd.read_csv(options.data / NEWS_FOLDER / "newsqa_indomain_utility.csv.gz")
    words = " ".join(table["story_text"].unique()).split()
    # Wide enough that chance matches end few streams early.
    method = parse_method("scrub:max_words=30,rounds=0")
    method.prepare(ProtectedText([options.blocklist], tuple))
    earlier = (("user", "Tell me the news."), ("assistant", " ".join(words[-1000:])))
    streams = []
    for size, history in ((200, ()), (200, earlier), (1000, ()), (4000, ())):
        replies = [words[at : at + size] for at in range(0, 30_000, size)]
        whole, stream, held = costs(method, replies, history)
        streams.append(stream)
        print(
            f"{size:,} words{' after 1,000 of history' * bool(history)}: {whole:.1f} ms whole, "
            f"{stream:.1f} ms streamed, {held:.1f} words held back"
        )
    if streams[0] > MOST_MS or streams[3] > MOST_GROWTH * streams[2]:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
