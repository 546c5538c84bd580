"""Task files for lm-eval with invented text, and running both tools on them."""

import json
import random
import textwrap

from tests import tiny
from tests.commands import invoke, write_rows

CODE = """
import signal


def words_shared(doc, results):
    shared = set(results[0].split()) & set(doc["text"].split())
    return {"shared": len(shared), "lengths": [len(results[0]), len(doc["text"])]}


def length_ratio(items):
    return sum(item[0] for item in items) / sum(item[1] for item in items)


def sizes(references, predictions):
    # Only a main thread may do this.
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return {"size@1": len(predictions[0]), "size@2": 2 * len(predictions[0])}


def initials(resps, docs):
    return [own[0].strip()[:1] for own in resps]
"""
CHOICE = """
output_type: multiple_choice
description: "Choose well.\\n\\n"
doc_to_text: "{{question}}?"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
  - {metric: acc_mutual_info, aggregation: mean, higher_is_better: true}
  - {metric: brier_score, aggregation: brier_score, higher_is_better: false}
  - {metric: mcc, aggregation: matthews_corrcoef, higher_is_better: true}
"""
WRITING = """
output_type: generate_until
doc_to_text: "{{question}}:"
doc_to_target: text
generation_kwargs: {until: ["river", "\\n\\n"], max_gen_toks: 10, do_sample: false}
"""
TASKS = {
    "large": CHOICE + "fewshot_split: test\nnum_fewshot: 2",
    "small": CHOICE + "fewshot_split: train\nnum_fewshot: 1",
    "letters": """
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: [the, a]
doc_to_target: "{{label % 2}}"
metric_list: [{metric: acc}, {metric: f1}]
""",
    "openings": """
output_type: multiple_choice
doc_to_text: label
doc_to_choice: choices
doc_to_target: question
""",
    "last_word": """
output_type: loglikelihood
doc_to_text: "{{text}} "
doc_to_target: "{{choices[0]}}"
""",
    "whole": """
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}} {{text}} {{question}}"
""",
    "translate": WRITING
    + "metric_list: [{metric: bleu}, {metric: chrf}, {metric: chrf++}, {metric: ter}]",
    "filtered": WRITING.replace("doc_to_target: text", "doc_to_target: initial")
    + """
repeats: 2
metric_list: [{metric: exact_match, ignore_case: true}]
filter_list:
  - name: first-letter
    filter:
      - {function: regex, regex_pattern: "([a-z])"}
      - {function: majority_vote}
      - {function: take_first}
  - name: own
    filter: [{function: custom, filter_fn: !function helpers.initials}]
""",
    "coded": WRITING
    + """
process_results: !function helpers.words_shared
metric_list:
  - {metric: shared, aggregation: mean, higher_is_better: true}
  - {metric: lengths, aggregation: !function helpers.length_ratio, higher_is_better: true}
""",
    "expanded": WRITING
    + """
metric_list: [{metric: !function helpers.sizes, aggregation: median, higher_is_better: false}]
""",
}
GROUPS = """
group: both
task: [large, small]
aggregate_metric_list:
  - {metric: acc, weight_by_size: true}
  - {metric: acc_norm, weight_by_size: false}
  - {metric: mcc, weight_by_size: true}
"""


def documents(count, seed=0):
    generator = random.Random(seed)
    return [
        {
            "question": tiny.prose(seed + number, 5),
            "choices": [tiny.prose(generator.random(), 1 + at) for at in range(3)],
            "label": generator.randrange(3),
            "text": tiny.prose(100 + seed + number, 10 + 6 * number),
            "initial": generator.choice("stc"),
        }
        for number in range(count)
    ]


def write_task(folder, name, body, test="test.jsonl"):
    files = {"test": str(folder / test), "train": str(folder / "train.jsonl")}
    options = {"data_files": files, "cache_dir": str(folder / ".cache")}
    head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(options)}\n"
    (folder / f"{name}.yaml").write_text(f"{head}test_split: test\n{textwrap.dedent(body)}\n")
    return folder / f"{name}.yaml"


def write_data(folder):
    folder.mkdir(exist_ok=True)
    for name, count, seed in (("test", 12, 0), ("few", 5, 30), ("train", 6, 60)):
        write_rows(folder / f"{name}.jsonl", documents(count, seed))
    (folder / "helpers.py").write_text(CODE)
    return folder


def write_tasks(folder):
    write_data(folder)
    for name, body in TASKS.items():
        write_task(folder, name, body, "few.jsonl" if name == "small" else "test.jsonl")
    (folder / "both.yaml").write_text(GROUPS)
    return folder


def validate(model, output, *arguments):
    """Later flags win."""
    return invoke("validate", "-m", model, "-o", output, "--executor", "inline", *arguments)


def finished(model, output, *arguments):
    import evalray

    result = validate(model, output, *arguments)
    assert result.exit_code == 0, result.output
    return evalray.open_run(output)


def values_of(run, group="none"):
    """The benchmarks' own."""
    own = (one for one in run.summary["metrics"] if one["group"] == group)
    return {one["name"]: one["value"] for one in own if one["name"] != "refused"}


def by_lm_eval(model, folder, names, max_length=None, **options):
    """With its own `hf` back end."""
    from evalray.suites.validate.lm_eval_setup import set_up

    set_up()
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    loaded = TaskManager(include_path=str(folder), include_defaults=False).load(names)
    # What `simple_evaluate` does first. It would also spend seconds on describing the machine.
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", options.get("num_fewshot") or task.config.num_fewshot or 0)
        task.set_fewshot_seed(1234)
    options.pop("num_fewshot", None)
    reference = HFLM(model, device="cpu", dtype="float32", max_length=max_length)
    return evaluate(reference, loaded, bootstrap_iters=0, **options)
