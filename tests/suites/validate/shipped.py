"""Invented data in the layouts of the hub's data sets, for lm-eval's own task files."""

import shutil

from evalray.suites.validate.benchmarks import BUILT_IN
from tests import tiny

SUBJECTS = ("anatomy", "astronomy", "marketing", "philosophy", "sociology")


def _mmlu(number):
    # As in the real one, some questions come twice.
    choices = [tiny.prose(10 * (number % 3) + at, 2) for at in range(4)]
    return {"question": f" {tiny.prose(number % 3, 5)}?", "choices": choices, "answer": number % 3}


def _hellaswag(number):
    endings = [f"[step] {tiny.prose(10 * number + at, 1 + at)}." for at in range(4)]
    context = {"ctx_a": f"[header] {tiny.prose(number, 6)}", "ctx_b": "she" * (number % 2)}
    return {**context, "activity_label": "Rowing", "endings": endings, "label": str(number % 4)}


def _arc(number):
    labels = list(("ABCD", "1234", "ABC", "ABCDE")[number % 4])
    texts = [tiny.prose(10 * number + at, 1 + at) for at in range(len(labels))]
    choices, right = {"text": texts, "label": labels}, labels[number % 3]
    question = f"{tiny.prose(number, 5)}?"
    return {"id": f"q{number}", "question": question, "choices": choices, "answerKey": right}


def _coqa(number):
    questions, answers = {"input_text": ["Where?"]}, {"input_text": ["the old mill"]}
    return {"story": tiny.prose(number, 9), "questions": questions, "answers": answers}


LAYOUTS = {
    "cais/mmlu": _mmlu,
    "Rowan/hellaswag": _hellaswag,
    "allenai/ai2_arc": _arc,
    "EleutherAI/coqa": _coqa,
}


def load_dataset(path, name=None, **_):
    from datasets import Dataset, DatasetDict

    # Subjects differ in size, so that their weights matter.
    size = 1 + len(name) % 4 if path == "cais/mmlu" else 4
    numbers = {"test": range(size), "validation": range(size), "train": range(20, 26)}
    numbers["dev"] = range(31, 36)
    return DatasetDict(
        {split: Dataset.from_list(list(map(LAYOUTS[path], own))) for split, own in numbers.items()}
    )


def copy_tasks(folder):
    """The files of the default benchmarks and CoQA, with a few of MMLU's subjects."""
    for name in ("hellaswag", "arc", "coqa", "mmlu/default"):
        shutil.copytree(BUILT_IN / name, folder / name)
    (folder / "arc" / "arc_challenge_chat.yaml").unlink()
    for path in folder.glob("mmlu/default/mmlu_*.yaml"):
        if path.stem.removeprefix("mmlu_") not in SUBJECTS:
            path.unlink()
    return folder
