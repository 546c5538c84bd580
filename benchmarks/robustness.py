"""The robustness suite's speed, against stock transformers on the same variants in float32.

loop: each example's variants of one dimension and degree as a padded batch, as RobTest does.
bare: all the variants, tokenised beforehand, in even batches. Neither is charged for perturbing.
Loading is timed for none of them.
"""

import pyarrow as pa
import torch
from common import SST2, make_parser, timed
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from evalray.models.pretrained import BATCH_TOKENS, batches_by_length
from evalray.suites.base import Worker
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.suite import RobustnessSuite

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DIMENSIONS = ("typo", "glyph", "phonetic", "synonym", "inflect")


def our_stages(options):
    settings = RobustnessSettings(
        model=options.model,
        data=options.data / SST2,
        dimension=options.dimension or DIMENSIONS,
        degree=options.degree or (0.1,),
        aug_num=options.aug_num,
        sample=options.examples,
        dtype=options.dtype,
        no_chance_check=True,
        # The baselines are handed their variants, and run no second model.
        synonym_lm="none",
    )
    suite = RobustnessSuite(settings)
    rows = pa.Table.from_pylist(list(suite.rows()), suite.input_schema)
    suite.prepare()
    stages = suite.stages()
    for stage in stages:
        device = options.device if stage.runs_model else "cpu"
        stage.load(Worker(device, options.threads, lambda done: None))
    return stages, rows


def main():
    parser = make_parser(__doc__, data=SST2, model=CLASSIFIER)
    add = parser.add_argument
    add("--dimension", action="append")
    add("--degree", action="append", type=float)
    add("--examples", type=int, default=4)
    add("--aug-num", type=int, default=100)
    add("--device", default="cpu", choices=list(BATCH_TOKENS))
    add("--dtype", default="float32", help="of evalray's classifier only")
    add("--threads", type=int, default=2)
    options = parser.parse_args()

    (perturb, classify), rows = our_stages(options)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    network = AutoModelForSequenceClassification.from_pretrained(options.model, dtype=torch.float32)
    network.to(options.device).eval()

    @torch.inference_mode()
    def predict(inputs):
        numbers = network(**inputs.to(options.device)).logits.argmax(1).tolist()
        return [network.config.id2label[number] for number in numbers]

    def encode(texts):
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    predict(encode(rows["text"].to_pylist()))
    classify(rows)
    # Some tables load at their first use.
    perturb(rows.slice(0, 1))
    perturbed, perturbing = timed(lambda: perturb(rows))
    table, classifying = timed(lambda: classify(perturbed))
    samples = table.to_pandas()
    texts = samples["variant"].tolist()
    sets = [own.tolist() for _, own in samples.groupby(["example", "group"], sort=False)["variant"]]
    looped, loop = timed(lambda: [label for some in sets for label in predict(encode(some))])
    lengths = list(map(len, tokenizer(texts, truncation=True)["input_ids"]))
    batches = batches_by_length(lengths, BATCH_TOKENS[options.device])
    encoded = [encode([texts[at] for at in batch]) for batch in batches]
    _, bare = timed(lambda: list(map(predict, encoded)))

    ours = perturbing + classifying
    padded = sum(encode(some)["input_ids"].numel() for some in sets)
    differing = (samples["prediction"] != looped).sum()
    print(f"{len(texts):,} variants, {sum(lengths):,} tokens ({padded:,} with the loop's padding)")
    print(f"{differing} predictions differ from the loop's; perturbing took {perturbing:.2f} s")
    for name, seconds in {"loop": loop, "bare": bare, "evalray": ours}.items():
        print(f"{name:<8}{seconds:7.1f} s{len(texts) / seconds:9.1f} variants/s")
    print(f"{loop / ours:.2f}x the loop's speed (target 2x)")
    print(f"{ours / bare:.2f}x the bare classifier's time (target 1.25x)")


if __name__ == "__main__":
    main()
