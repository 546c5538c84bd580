"""The score of one output. An empty or unreadable one gets the lowest, and stays in the mean."""

from typing import Any

from evalray.metrics.answers import (
    extract_answer,
    extract_choice,
    extract_grade,
    rouge_l_recall,
    token_f1,
    trim_answer,
)
from evalray.models import Generation
from evalray.suites.base import InputRow

LOWEST_GRADE, HIGHEST_GRADE = 1, 10


def score_columns(sample: InputRow) -> dict[str, Any]:
    """A turn that is not empty has no score until the judge has seen it."""
    output, expected = sample["output"], sample["expected"]
    if not output.strip():
        return {"empty": True, "score": LOWEST_GRADE if sample["kind"] == "turn" else 0}
    match sample["kind"]:
        case "question":
            answer = extract_answer(output)
            score = token_f1(answer, trim_answer(expected))
            return {"answer": answer, "score": score, "unreadable": not answer}
        case "choice":
            choice = extract_choice(output, sample["letters"])
            return {"answer": choice, "score": float(choice == expected), "unreadable": not choice}
        case "summary":
            return {"score": rouge_l_recall(output, expected)}
    return {}


def grade_columns(reply: Generation) -> dict[str, Any]:
    if reply.error:
        return {"error": reply.error}
    grade = extract_grade(reply.text, LOWEST_GRADE, HIGHEST_GRADE)
    return {"judge_reply": reply.text, "score": grade, "unreadable": grade is None}
