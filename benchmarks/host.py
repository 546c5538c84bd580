"""The host's time in one decoding step: choosing each row's token, and adding it to its job.

No model runs. Rows write news text under stop strings, and some of them copy protected articles.
The logits are on a pretend GPU, so the code takes a GPU's path, and the time inside calls on that
device is left out. Those calls are counted, since a real GPU takes some microseconds to start each.
"""

import random
import time
from statistics import mean

import torch
from common import MODEL, NEWS, make_parser, news_articles

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import Message, parse_method
from evalray.models import Decoding, GenerateRequest
from evalray.models.job import Job
from evalray.models.sampling import Choice, Chooser
from evalray.models.tokenizer import load_tokenizer
from tests.pretend_gpu import OnGpu, PretendGpu

ROWS, TOKENS_IN, WARM_STEPS, STEPS = 256, 500, 4, 12
STOP = ("\n\nQuestion:", "Answer:", "###")
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
MEMFREE = {
    "word": "memfree:n=6",
    "char": "memfree:n=30,unit=char",
    "token": "memfree:n=6,unit=token",
}
# Each case's methods, the share of its rows that copy, and how it decodes.
CASES = {
    "none": (["none"], 0, {}),
    "none, sampled": (["none"], 0, SAMPLED),
    "none, logprobs": (["none"], 0, {"logprobs": 5}),
    "top-k": (["top-k"], 0, {}),
    "rcad": (["rcad"], 0, {}),
    **{
        f"{unit}, {share:.0%} copying": ([spec], share, {})
        for unit, spec in MEMFREE.items()
        for share in (0, 0.25, 1)
    },
    "word, 100% copying, sampled": ([MEMFREE["word"]], 1, SAMPLED),
    "sweep, 100% copying": (["none", MEMFREE["word"], "top-k", "rcad"], 1, {}),
}


class Writer:
    """Stands in for the model: each row wants its article's next token, and has second choices."""

    def __init__(self, tokenizer, articles):
        self.tokenizer = tokenizer
        half, length = len(articles) // 2, TOKENS_IN + WARM_STEPS + STEPS
        documents = [Document(str(at), text) for at, text in enumerate(articles[:half])]
        self.protected = ProtectedText([], lambda: documents, tokenizer)
        self._copied, self._free = (
            [ids for ids in tokenizer.encode_texts(own) if len(ids) >= length]
            for own in (articles[:half], articles[half:])
        )
        self._logits = torch.randn(2 * ROWS, tokenizer.size, generator=torch.manual_seed(0))

    def steps(self, specs, share, decoding):
        """Yields the milliseconds, the waits and the device's calls of each step."""
        methods, generator = [parse_method(spec) for spec in specs], random.Random(0)
        for method in methods:
            method.prepare(self.protected)
        prompt = self.tokenizer.chat(Message("Go on with the article."))
        decoding = Decoding(2 * TOKENS_IN, stop=STOP, **decoding)
        jobs, texts = [], []
        for row in range(ROWS):
            request = GenerateRequest(prompt, decoding, row, methods[row % len(methods)])
            pool = self._copied if generator.random() < share else self._free
            job, ids = Job(request, self.tokenizer), pool[row % len(pool)]
            for token in ids[:TOKENS_IN]:
                # A stray token now and then, so that the rows do not all meet a veto in one step.
                job.add(token if generator.random() > 0.2 else generator.choice(ids))
                if job.done:
                    job = Job(request, self.tokenizer)
            jobs.append(job)
            texts.append(ids)
        chooser = Chooser(self.tokenizer.size, self.tokenizer.end_ids)
        for step in range(TOKENS_IN, TOKENS_IN + WARM_STEPS + STEPS):
            wanted = torch.tensor([[ids[step], *generator.sample(ids, 3)] for ids in texts] * 2)
            usual = self._logits.gather(1, wanted)
            self._logits.scatter_reduce_(
                1, wanted, torch.tensor([20.0, 17, 16, 15]).expand(wanted.shape), "amax"
            )
            with torch.inference_mode():
                yield step_once(chooser, self._logits.as_subclass(OnGpu), jobs)
            self._logits.scatter_(1, wanted, usual)


def step_once(chooser, logits, jobs):
    going = [(at, job) for at, job in enumerate(jobs) if not job.done]
    paired = {at: ROWS + at for at, job in going if job.request.method.needs_protected_text}
    with PretendGpu() as gpu:
        start = time.thread_time()
        choices = [
            Choice(job.row, job.request.method, job.request.decoding, at, paired.get(at))
            for at, job in going
        ]
        for (_, job), [pick] in zip(going, chooser.choose(logits, choices), strict=True):
            job.add(*pick)
        return 1e3 * (time.thread_time() - start - gpu.seconds), gpu.waits, gpu.calls


def run_cases(options, names):
    """Yields each case's name, its mean milliseconds, and its most waits and mean calls."""
    writer = Writer(load_tokenizer(options.model), news_articles(options.data))
    for name in names:
        times, waits, calls = zip(*[*writer.steps(*CASES[name])][WARM_STEPS:], strict=True)
        yield name, mean(times), max(waits), mean(calls)


def measure(options):
    """The milliseconds of a step in each case. The options need `data` and `model`."""
    return {name: milliseconds for name, milliseconds, *_ in run_cases(options, CASES)}


def main():
    parser = make_parser(__doc__, data=NEWS, model=MODEL)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES], metavar="CASE")
    options = parser.parse_args()
    print(f"{ROWS} rows, {TOKENS_IN} tokens in (targets: under 3 ms, and at most 6 waits)")
    for name, milliseconds, waits, calls in run_cases(options, options.only):
        print(f"  {name:<28} {milliseconds:5.2f} ms {waits:3} waits {calls:5.0f} device calls")


if __name__ == "__main__":
    main()
