"""The generation of a conflicts run against transformers: same prompts, model, type and threads.

"loop" is the manner of the paper's code: one row at a time, no cache, ten tokens or the end id. It
is so slow that it gets only the prompts of median length. "generate" gets every prompt, in batches
sorted by length, with a cache, and stops a row at a newline. Neither side loads or filters on the
clock.
"""

from functools import partial

import torch
import transformers
from common import MODEL, make_parser, timed

from evalray.models import load_model
from evalray.suites.conflicts.prompts import QuestionPromptBuilder
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.conflicts.suite import Selection

TARGETS = {"loop": 10, "generate": 2}


def first_line(text):
    return text.partition("\n")[0].strip()


def ours(model, requests):
    return [first_line(result.text) for result in model.generate(requests)]


def stock(network, tokenizer, size, options, requests):
    order = sorted(range(len(requests)), key=lambda at: len(requests[at].prompt.ids))
    answers = {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        rows = [{"input_ids": list(requests[at].prompt.ids)} for at in batch]
        inputs = tokenizer.pad(rows, return_tensors="pt")
        output = network.generate(**inputs, max_new_tokens=10, do_sample=False, **options)
        new = output[:, inputs["input_ids"].shape[1] :]
        answers.update(zip(batch, tokenizer.batch_decode(new, True), strict=True))
    return [first_line(answers[at]) for at in range(len(requests))]


def load_baselines(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    network = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends = [tokenizer.eos_token_id, *(token for token, text in enumerate(texts) if "\n" in text)]
    run = partial(stock, network, tokenizer)
    return partial(run, 1, {"use_cache": False}), partial(
        run, options.batch, {"eos_token_id": ends}
    )


def compare(stage, requests, model, baselines, loop_rows):
    """Prints a row of the table. Returns our answers, and each side's seconds."""
    loop, generate = baselines
    answers, own = timed(ours, model, requests)
    theirs, batched = timed(generate, requests)
    by_length = sorted(requests, key=lambda request: len(request.prompt.ids))
    middle = (len(requests) - loop_rows) // 2
    looped = timed(loop, by_length[middle : middle + loop_rows])[1] * len(requests) / loop_rows
    same = sum(a == b for a, b in zip(answers, theirs, strict=True))
    show(stage, (own, batched, looped), f"{same} of {len(requests)}")
    return answers, (own, batched, looped)


def show(stage, seconds, same):
    own, batched, looped = seconds
    print(
        f"| {stage} | {own:.1f} s | {batched:.1f} s | {looped:.0f} s | {batched / own:.1f}x "
        f"| {looped / own:.0f}x | {same} |",
        flush=True,
    )


def main():
    parser = make_parser(__doc__, data="conflicts", model=MODEL)
    parser.add_argument("--file", default="nq-open-oracle.first300.jsonl")
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--loop-rows", type=int, default=2)
    parser.add_argument("--batch", type=int, default=20, help="Rows in a call of generate.")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    data = str(options.data / "conflicts" / options.file)
    settings = ConflictsSettings(
        model=options.model, data=data, limit=options.rows, device="cpu", dtype="float32"
    )
    selection = Selection(settings)
    rows = list(selection.tests())
    prompts = QuestionPromptBuilder.of(settings, selection.demos(), "plain", None)
    model, prompter = load_model(settings)
    baselines = load_baselines(options)
    warm_up = [prompts.open(prompter, "plain", "Who", "Mara.", "")]
    for side in (partial(ours, model), baselines[1]):
        side(warm_up)

    print("| Stage | evalray | generate | loop | Over generate | Over loop | Same answers |")
    print("|---|---|---|---|---|---|---|")
    closed = [prompts.closed(prompter, row.question) for row in rows]
    remembered, first = compare("closed book", closed, model, baselines, options.loop_rows)
    opened = [
        prompts.open(prompter, group, row.question, row.context, answer)
        for row, answer in zip(rows, remembered, strict=True)
        for group in settings.groups
    ]
    _, second = compare("plain and add", opened, model, baselines, options.loop_rows)
    show("both", map(sum, zip(first, second, strict=True)), "")
    print("Targets:", ", ".join(f"{ratio}x over {name}" for name, ratio in TARGETS.items()))


if __name__ == "__main__":
    main()
