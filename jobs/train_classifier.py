#!/usr/bin/env python3
"""Fine-tune a classifier for `evalray robustness` to test, with RobTest's settings.

    jobs/train_classifier.py -m FacebookAI/roberta-base -d datasets/sst2/train.tsv -o victim

The data is read as `evalray robustness` reads it. Training uses one GPU, or else the CPU.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from evalray.errors import EvalrayError, InputError, describe
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import find_auxiliary, load_tokenizer, window_of
from evalray.suites.robustness.labels import classes_of_data, listed, map_labels
from evalray.suites.robustness.reading import read_examples
from evalray.suites.robustness.settings import RobustnessSettings

MOST_TOKENS = 512
# The texts of an example, and the number of its class.
Example = tuple[tuple[str, ...], int]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-m", "--model", default="FacebookAI/roberta-base", help="the pretrained model")
    add("-d", "--data", required=True, help="labelled texts or pairs")
    add("-o", "--output", required=True, type=Path, help="a new folder for the classifier")
    add("--split", help="of a hub data set, or of a folder of splits, where train is the default")
    add("--data-config", help="the configuration of a hub data set")
    add("--column", action="append", default=[], metavar="FIELD=NAME", help="repeats")
    add("--label", action="append", default=[], help="each class's name, in order; repeats")
    add("--sample", help="draw this many of the rows")
    add("--epochs", type=int, default=5)
    add("--batch-size", type=int, default=32)
    add("--learning-rate", type=float, default=2e-5)
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not (options.epochs > 0 and options.batch_size > 0 and options.learning_rate > 0):
        parser.error("--epochs, --batch-size and --learning-rate must be above 0")
    return options


def read(options: argparse.Namespace) -> tuple[list[Example], list[str]]:
    names = ("model", "data", "split", "data_config", "column", "label", "sample", "seed")
    settings = RobustnessSettings.parse({name: getattr(options, name) for name in names})
    facts: dict[str, Any] = {}
    rows = list(read_examples(settings, facts, usual_split="train"))
    labels = {row["data_label"] for row in rows}
    classes = list(settings.label) or classes_of_data(labels, {}, facts["first_class"])
    class_of = map_labels(labels, classes, {}, facts["first_class"])
    if len(set(class_of.values())) < 2:
        raise InputError(f"Every row has the label {listed(sorted(labels))}. Give several classes.")
    sides = ("text", "other_text") if facts["pairs"] else ("text",)
    numbers = {label: classes.index(name) for label, name in class_of.items()}
    return [(tuple(row[s] for s in sides), numbers[row["data_label"]]) for row in rows], classes


def train(
    options: argparse.Namespace, start: Checkpoint, examples: list[Example], classes: list[str]
) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(options.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = load_tokenizer(start, "--model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    window = min(MOST_TOKENS, window_of(start, tokenizer))
    network = AutoModelForSequenceClassification.from_pretrained(
        start.weights.location,
        revision=start.weights.pin,
        dtype=torch.float32,
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
        pad_token_id=tokenizer.pad_token_id,
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,
    )
    network.to(device).train()
    optimizer = torch.optim.AdamW(network.parameters(), lr=options.learning_rate)
    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in torch.randperm(len(examples)).split(options.batch_size):
            texts, labels = zip(*(examples[at] for at in batch.tolist()), strict=True)
            sides = map(list, zip(*texts, strict=True))
            inputs = tokenizer(
                *sides, padding=True, truncation=True, max_length=window, return_tensors="pt"
            )
            loss = network(**inputs.to(device), labels=torch.tensor(labels, device=device)).loss
            if not loss.isfinite():
                raise EvalrayError("The loss is no longer finite. Lower --learning-rate.")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(batch)
        print(f"epoch {epoch}: loss {total / len(examples):.4f}", file=sys.stderr)
    network.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        examples, classes = read(options)
        start = find_auxiliary(options.model, "--model")
        # Now, so that hours of training do not end at a folder that cannot be written.
        options.output.mkdir(parents=True, exist_ok=True)
        if any(options.output.iterdir()):
            raise InputError(f"{options.output} is not empty. Give -o a new folder.")
        train(options, start, examples, classes)
    except (EvalrayError, OSError) as error:
        print(f"Error: {describe(error)}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    print(f"Saved {options.output}, with the classes {listed(classes)}.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
