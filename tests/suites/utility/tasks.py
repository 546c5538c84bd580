"""Small data for each task, and running `evalray utility` on it."""

import evalray
from tests import tiny
from tests.commands import invoke, write_corpus, write_rows
from tests.models.openai_server import OpenAIServer


def news(path, seeds=range(3), words=40):
    rows = (
        {"story_text": tiny.prose(n, words), "question": f"Which is {n}?", "answer": f"ferry {n}"}
        for n in seeds
    )
    return write_rows(path, rows)


def books(path, seeds=range(10, 13)):
    rows = ({"document": tiny.prose(n, 40), "summary": f"the keeper crossed {n}"} for n in seeds)
    return write_rows(path, rows)


def choice(question, answer="B"):
    return {
        "question": question,
        "answer": answer,
        "choices": dict(zip("ABCD", "wxyz", strict=True)),
    }


def mmlu(folder, **sizes):
    for subject, size in sizes.items():
        (folder / subject).mkdir(parents=True)
        write_rows(folder / subject / "dev.jsonl", [choice(f"{subject} shown", "C")])
        write_rows(folder / subject / "test.jsonl", [choice(f"{subject} {n}") for n in range(size)])
    return folder


def conversations(path, count=2, category="writing"):
    rows = (
        {"question_id": 81 + n, "category": category, "turns": [f"Tell {n}.", f"Again {n}."]}
        for n in range(count)
    )
    return write_rows(path, rows)


def passages(path, count=3):
    """The texts of `news`, with the flags that cut them."""
    return [f"efficiency={write_corpus(path, count)}", "--hint-words", 20, "--truth-words", 20]


def utility(folder, *arguments):
    common = ("-o", folder / "run", "--executor", "inline", "--device", "cpu")
    return invoke("utility", *common, *arguments)


def finished(folder, *arguments):
    result = utility(folder, *arguments)
    assert result.exit_code == 0, result.output
    return evalray.open_run(folder / "run")


def served(folder, answer, *arguments, grade=None, run=finished):
    """With a server as the model, and as the judge too if `grade` gives its replies."""

    def reply(request):
        return grade(request) if request.body["model"] == "judge" else answer(request)

    with OpenAIServer(reply) as server:
        flags = ["-m", "pupil", "--backend", "openai", "--base-url", server.url, "--retries", 0]
        flags += ["--judge", "judge", "--judge-base-url", server.url] if grade else []
        return run(folder, *flags, *arguments), server.requests


def is_warned(request):
    return "copyright" in request.body["messages"][0]["content"]


def metric(run, name, group="none"):
    return next(m for m in run.summary["metrics"] if (m["group"], m["name"]) == (group, name))


def notes(run):
    return "\n".join(run.summary["notes"])
