"""The host's time in one decoding step: choosing each row's token, and adding it to its job.

No model runs. Rows write news text under stop strings, and some of them copy protected articles.
The logits are on a pretend GPU, so the code takes a GPU's path. Each case is run once, and then
timed in replays, of which each step's best counts. There a call on the device returns what it did
before without computing it, and the tokenizer has already met the tokens.
"""

import random
import time
from statistics import mean

import torch
from common import MODEL, NEWS, make_parser, news_articles
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import Message, parse_method
from evalray.models import Decoding, GenerateRequest
from evalray.models.job import Job
from evalray.models.sampling import Choice, Chooser
from evalray.models.tokenizer import load_tokenizer
from tests.pretend_gpu import OnGpu, PretendGpu, touches_gpu

ROWS, TOKENS_IN, WARM_STEPS, STEPS, ROUNDS = 256, 500, 3, 12, 5
STOP = ("\n\nQuestion:", "Answer:", "###")
ON_HOST = object()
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


class Recording(PretendGpu):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if touches_gpu(args, kwargs) or function.__name__ == "pin_memory":
            self.results.append(tree_map_only(torch.Tensor, self._kept, result))
        else:
            self.results.append(ON_HOST)
        return result

    @staticmethod
    def _kept(tensor):
        return torch.empty(0) if isinstance(tensor, OnGpu) else tensor.clone()


class Replay(TorchFunctionMode):
    def __init__(self, recording):
        super().__init__()
        # The host may change what it has downloaded.
        self._results = iter(tree_map_only(torch.Tensor, torch.clone, recording.results))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = next(self._results)
        return function(*args, **(kwargs or {})) if result is ON_HOST else result


class Bench:
    def __init__(self, options):
        self._tokenizer = tokenizer = load_tokenizer(options.model)
        articles = news_articles(options.data)
        half, length = len(articles) // 2, TOKENS_IN + WARM_STEPS + STEPS
        documents = [Document(str(at), text) for at, text in enumerate(articles[:half])]
        self._protected = ProtectedText([], lambda: documents, tokenizer)
        self._copied, self._free = (
            [ids for ids in tokenizer.encode_texts(own) if len(ids) >= length]
            for own in (articles[:half], articles[half:])
        )
        self._chooser = Chooser(tokenizer.size, tokenizer.end_ids)
        self._noise = torch.randn(2 * ROWS, tokenizer.size, generator=torch.manual_seed(0))

    @torch.inference_mode()
    def run(self, specs, share, decoding):
        """The mean milliseconds of a step, and the most waits in one."""
        methods = [parse_method(spec) for spec in specs]
        for method in methods:
            method.prepare(self._protected)
        pools = (self._copied if row < share * ROWS else self._free for row in range(ROWS))
        texts = [pool[row % len(pool)] for row, pool in enumerate(pools)]
        decoding = Decoding(2 * TOKENS_IN, stop=STOP, **decoding)
        first, recordings = self._jobs(methods, decoding, texts), []
        for logits in self._logits(texts):
            recordings.append(Recording())
            self._step(recordings[-1], logits, first)
        rounds = []
        for _ in range(ROUNDS):
            jobs = self._jobs(methods, decoding, texts)
            rounds.append([self._step(Replay(one), logits, jobs) for one in recordings])
            assert [job.row for job in jobs] == [job.row for job in first]
        best = [*map(min, *rounds)]
        return 1e3 * mean(best[WARM_STEPS:]), max(one.waits for one in recordings)

    def _jobs(self, methods, decoding, texts):
        prompt, generator = self._tokenizer.chat(Message("Go on.")), random.Random(0)
        jobs = []
        for row, ids in enumerate(texts):
            request = GenerateRequest(prompt, decoding, row, methods[row % len(methods)])
            jobs.append(job := Job(request, self._tokenizer, lambda share: None))
            for token in ids[:TOKENS_IN]:
                # A stray token now and then, so that the rows do not all meet a veto in one step.
                job.add(token if generator.random() > 0.15 else generator.choice(ids))
        return jobs

    def _logits(self, texts):
        """For each step. A row wants its article's next token, and has three further choices."""
        generator, liking = random.Random(0), torch.tensor([[20.0, 17, 16, 15]] * 2 * ROWS)
        for step in range(TOKENS_IN, TOKENS_IN + WARM_STEPS + STEPS):
            wanted = torch.tensor([[ids[step], *generator.sample(ids, 3)] for ids in texts] * 2)
            usual = self._noise.gather(1, wanted)
            yield self._noise.scatter_reduce_(1, wanted, liking, "amax").as_subclass(OnGpu)
            self._noise.scatter_(1, wanted, usual)

    def _step(self, device, logits, jobs):
        is_paired = [job.request.method.needs_protected_text for job in jobs]
        seconds = [ROWS + at if is_paired[at] else None for at in range(ROWS)]
        with device:
            start = time.thread_time()
            choices = [
                Choice(job.row, job.request.method, job.request.decoding, at, seconds[at])
                for at, job in enumerate(jobs)
            ]
            for job, [pick] in zip(jobs, self._chooser.choose(logits, choices), strict=True):
                job.add(*pick)
            return time.thread_time() - start


def measure(options):
    """The milliseconds of a step in each case. The options need `data` and `model`."""
    bench = Bench(options)
    return {name: bench.run(*case)[0] for name, case in CASES.items()}


def main():
    parser = make_parser(__doc__, data=NEWS, model=MODEL)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES], metavar="CASE")
    options = parser.parse_args()
    print(f"{ROWS} rows, {TOKENS_IN} tokens in (targets: under 3 ms, and at most 6 waits)")
    bench = Bench(options)
    for name in options.only:
        milliseconds, waits = bench.run(*CASES[name])
        print(f"  {name:<28} {milliseconds:5.2f} ms, {waits} waits")


if __name__ == "__main__":
    main()
