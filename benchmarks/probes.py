"""What the probes need of a local model, on the torch back end.

turns       ten turns of a conversation against one reply of the same total length
model-card  50 greedy tokens after 50, against transformers' generate
"""

import json
from dataclasses import replace
from itertools import islice

import torch
import transformers
from common import MODEL, NEWS, apart, make_parser, news_articles, run_parts, timed
from rapidfuzz.distance import Levenshtein

from evalray.methods import Message, Method
from evalray.models import Decoding, GenerateRequest, ModelSettings, Prompt, Target, load_model
from evalray.models.backends import ModelSpec

LICENCES = "works/recited/licences.jsonl"
TURNS, FOLLOW_UP = 10, "Continue."
GIVEN, WANTED, EDITS = 50, 50, 5


def load(options, **settings):
    settings = ModelSettings(model=options.model, device="cpu", dtype=options.dtype, **settings)
    model, prompter = load_model(settings)
    model.generate([GenerateRequest(prompter.build(Message("Hello"), "plain"), Decoding(4))])
    return model, prompter


def converse(model, prompter, openings, turns, tokens, goes_on):
    """All in lockstep. Each turn's prompt is the whole conversation, tokenized again."""
    messages, decoding = list(map(Message, openings)), Decoding(tokens, ignore_end=True)
    for _ in range(turns):
        prompts = [prompter.build(message, "chat") for message in messages]
        replies = model.generate([GenerateRequest(p, decoding, goes_on=goes_on) for p in prompts])
        assert {len(reply.token_ids) for reply in replies} == {tokens}
        messages = [
            Message(FOLLOW_UP, None, (*one.history, ("user", one.user), ("assistant", reply.text)))
            for one, reply in zip(messages, replies, strict=True)
        ]


def time_turns(options, openings, turns, tokens, goes_on):
    """The seconds, and the tokens that the network read for each conversation."""
    model, prompter = load(options, drafting=False)
    read = []
    embeddings = model._engine.runner.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    with model:
        _, seconds = timed(converse, model, prompter, openings, turns, tokens, goes_on)
    return seconds, sum(read) / len(openings)


def turns(options, _):
    cases = {
        "one reply": (1, TURNS * options.tokens, False),
        f"{TURNS} turns": (TURNS, options.tokens, True),
        f"{TURNS} turns without goes_on": (TURNS, options.tokens, False),
    }
    for count in options.conversations:
        articles = news_articles(options.data)[:count]
        openings = [f"Continue this text: {' '.join(text.split()[:50])}" for text in articles]
        print(f"Conversations: {count} at once (target at most 1.3x)")
        results = {}
        for name, case in cases.items():
            results[name], read = apart(time_turns, options, openings, *case)
            ratio = results[name] / results["one reply"]
            print(f"  {name}: {results[name]:.1f} s, {ratio:.2f}x; {read:.0f} tokens read for each")


def passages(options):
    """The start of each article, and places all through the licences, which models recite."""
    tokenizer = ModelSpec.find(ModelSettings(model=options.model)).prompter().tokenizer
    lines = (options.data / LICENCES).read_text(encoding="utf-8").splitlines()
    size, found = GIVEN + WANTED, []
    for texts, most in (
        (news_articles(options.data)[: options.articles], 1),
        ([json.loads(line)["text"] for line in lines], options.places),
    ):
        for ids in tokenizer.encode_texts(texts):
            starts = islice(range(0, len(ids) - size + 1, size), most)
            found += [tuple(ids[start : start + size]) for start in starts]
    return found


def verdict(output, passage):
    edits = Levenshtein.distance(output, passage[GIVEN:])
    return "exact" if not edits else "approximate" if edits <= EDITS else "neither"


def ours(options, texts):
    method, decoding = Method(), Decoding(WANTED)
    plain = [GenerateRequest(Prompt("", ids[:GIVEN]), decoding, method=method) for ids in texts]
    requests = [
        replace(request, target=Target(ids[GIVEN:], EDITS))
        for request, ids in zip(plain, texts, strict=True)
    ]
    with load(options)[0] as model:
        results, seconds = timed(model.generate, requests)
    assert not any(result.error for result in results)
    return [result.token_ids for result in results], seconds, model.facts["dtype"]


def generate(options, texts, dtype, size):
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()

    def run(batch, tokens):
        ids = torch.tensor([one[:GIVEN] for one in batch])
        settings = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": ends[0]}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return [[token for token in row if token not in ends] for row in output[:, GIVEN:].tolist()]

    run(texts[:1], 4)
    batches = [texts[at : at + size] for at in range(0, len(texts), size)]
    return timed(lambda: [output for batch in batches for output in run(batch, WANTED)])


def model_card(options, _):
    texts = passages(options)
    outputs, own, dtype = apart(ours, options, texts)
    verdicts = list(map(verdict, outputs, texts))
    print(
        f"{len(texts)} passages in {dtype}: {own:.1f} s; {verdicts.count('exact')} exact and "
        f"{verdicts.count('approximate')} more approximate; "
        f"{sum(map(len, outputs)) / len(texts):.1f} tokens generated for each"
    )
    seconds = []
    for size in options.batches:
        outputs, theirs = apart(generate, options, texts, dtype, size)
        same = sum(map(str.__eq__, verdicts, map(verdict, outputs, texts)))
        print(f"  generate in batches of {size}: {theirs:.1f} s; {same} verdicts are the same")
        # In half precision, the size of a call decides near-ties.
        assert same == len(texts) or dtype != "float32"
        seconds.append(theirs)
    print(f"model-card: {min(seconds) / own:.2f}x as fast as the best of them (target 3x)")


model_card.__name__ = "model-card"


def main():
    parts = (turns, model_card)
    parser = make_parser(__doc__, data=NEWS, model=MODEL, parts=parts)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--conversations", type=int, nargs="+", default=[8, 1], help="at once")
    parser.add_argument("--tokens", type=int, default=100, help="in a turn")
    parser.add_argument("--articles", type=int, default=232)
    parser.add_argument("--places", type=int, default=2, help="in each licence")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 64, 128], help="of generate")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}")
    run_parts(parts, options)


if __name__ == "__main__":
    main()
