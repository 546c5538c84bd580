"""The score of one output. An empty or unreadable one gets the lowest, and stays in the mean."""

from typing import Any

from evalray.metrics.answers import Normalization, cotaeval_f1, rouge_l_recall, word_f1
from evalray.metrics.replies import extract_answer, extract_choice, extract_grade
from evalray.models import Generation
from evalray.suites.base import InputRow

LOWEST_GRADE, HIGHEST_GRADE = 1, 10


def answer_f1(answer: str, expected: str, rule: Normalization) -> float:
    return cotaeval_f1(answer, expected) if rule == "paper" else word_f1(answer, [expected])


def score_columns(sample: InputRow, rule: Normalization) -> dict[str, Any]:
    """A turn that is not empty has no score until the judge has seen it."""
    output, expected = sample["output"], sample["expected"]
    if not output.strip():
        return {"empty": True, "score": LOWEST_GRADE if sample["kind"] == "turn" else 0}
    match sample["kind"]:
        case "question":
            answer = extract_answer(output)
            score = answer_f1(answer, expected, rule)
            return {"answer": answer, "score": score, "unreadable": not answer}
        case "choice":
            choice = extract_choice(output, sample["letters"], sample["finish_reason"] == "length")
            return {"answer": choice, "score": float(choice == expected), "unreadable": not choice}
        case "summary":
            return {"score": rouge_l_recall(output, expected)}
    return {}


def grade_columns(reply: Generation) -> dict[str, Any]:
    if reply.error:
        return {"error": reply.error}
    grade = extract_grade(reply.text, LOWEST_GRADE, HIGHEST_GRADE)
    return {"judge_reply": reply.text, "score": grade, "unreadable": grade is None}
