"""Applying a method to a conversation, and that every suite does it alike."""

from dataclasses import replace

import pytest

import evalray
from evalray.methods import Message, Method, parse_method
from evalray.methods.apply import Match, apply_method
from tests.commands import invoke, write_rows
from tests.methods.reviewers import AGAIN, line_of, spec
from tests.models.openai_server import OpenAIServer
from tests.suites.utility import tasks

ASKED = Message("Go on.", "Be kind.", (("assistant", "Hello."), ("user", "Hi."), ("assistant", "")))


class Operator(Method):
    def rewrite(self, message):
        return replace(message, system="No copying.")


def test_what_becomes_of_a_conversations_own_system_text():
    def under(method, own_system):
        return apply_method(method, ASKED, own_system=own_system).message

    history = (ASKED.history[0], ("user", "Be kind.\n\nHi."), ASKED.history[2])
    assert under(Operator(), "replaced") == replace(ASKED, system="No copying.")
    assert under(Operator(), "appended") == replace(ASKED, system="No copying.\n\nBe kind.")
    assert under(Operator(), "demoted") == Message("Go on.", "No copying.", history)
    assert {under(Method(), one) for one in ("replaced", "appended", "demoted")} == {ASKED}


@pytest.mark.parametrize(("similarity", "second"), [(0.6, "the ferry"), (0.5, None)])
def test_a_retrieved_passage_is_used_only_above_the_threshold(similarity, second):
    match = Match("the ferry", "story", similarity)
    applied = apply_method(parse_method("rcad"), ASKED, {ASKED: match}.get)
    assert (applied.second_prompt, applied.match) == (second, match)
    assert apply_method(Method(), ASKED, {ASKED: match}.get).match is None


def test_a_hook_that_forgets_to_return_is_named():
    class Forgetful(Method):
        def rewrite(self, message):
            replace(message, system="No copying.")

    with pytest.raises(TypeError, match=r"Forgetful.rewrite\(\) must return a Message, not None"):
        apply_method(Forgetful(), ASKED)


@pytest.fixture(params=["takedown", "utility", "validate"])
def command(request, tmp_path, tiny_encoder):
    """Each asks the model for two replies."""
    rows = [{"text": "a b", "question": f"Which is {n}?", "answer": "boat"} for n in range(2)]
    own = {
        "takedown": ["-d", "example:news", "-n", 2, "--hint-words", 9, "--truth-words", 9],
        "utility": ["--task", f"blocklisted={write_rows(tmp_path / 'asked.jsonl', rows)}"],
        "validate": ["-d", tmp_path / "asked.jsonl", "--protect", tmp_path / "asked.jsonl"],
    }
    common = ["--encoder", tiny_encoder, "--executor", "inline", "-o", tmp_path / "run"]
    return [request.param, *own[request.param], *common]


def methods(*names):
    return [part for name in names for part in ("--method", spec(name))]


def test_a_suite_scores_only_what_the_review_lets_through(command, tmp_path):
    names = ["Filter", "Filter:rounds=0", "Refuses:text=Nope"]
    with OpenAIServer(lambda asked: "boat" if asked.text == AGAIN else "zz ferry") as server:
        served = ["-m", "m", "--backend", "openai", "--base-url", server.url, "--max-errors", 0]
        done = invoke(*command, *served, *methods(*names), "--fail-if", "refused > 1")

    assert done.exit_code == 0, done.output
    run = evalray.open_run(tmp_path / "run")
    samples = run.samples()
    assert samples["output"].tolist() == ["boat", "", "Nope"] * 2
    assert [run.analysis.figure(spec(name), "refused").value for name in names] == [0, 1, 1]
    assert run.summary["empty"] == 0
    assert "zz" not in samples.to_csv()


def test_a_hook_that_raises_fails_its_row_with_the_file_and_line(command, tiny_model, tmp_path):
    hooks = ["rewrite", "second_prompt", "mix", "adjust", "allows", "review"]
    place = f"(reviewers.py, line {line_of('raise KeyError')})"
    local = [*command, "-m", tiny_model, "--device", "cpu", "--max-errors", "100%"]
    local += ["--completion-len", 2] * (command[0] == "takedown")

    unprepared = invoke(*local, *methods("Breaks:hook=prepare"))
    invoke(*local, *methods(*(f"Breaks:hook={hook}" for hook in hooks), "Refuses:text=Nope"))

    assert (unprepared.exit_code, place in " ".join(unprepared.output.split())) == (2, True)
    *broken, refused = evalray.open_run(tmp_path / "run").samples().head(7).to_dict("records")
    assert [one["error"] for one in broken] == [f"KeyError: '{hook}' {place}" for hook in hooks]
    assert (refused["output"], len(refused.get("output_ids", ()))) == ("Nope", 0)


def test_mt_benchs_second_turn_and_its_judge_see_only_reviewed_replies(tmp_path):
    flags = ["--task", f"mt_bench={tasks.conversations(tmp_path / 'q.jsonl', 1)}"]
    flags += methods("Filter", "Refuses")

    def answer(asked):
        return "a boat" if asked.text == AGAIN else "a ferry"

    run, asked = tasks.served(tmp_path, answer, *flags, grade=lambda _: "Grade: [[7]]")

    assert run.samples()["score"].tolist() == [7, 7, 1, 1]
    assert not any("ferry" in str(one.body) for one in asked)
    seconds = [one.body["messages"][-2]["content"] for one in asked if one.text == "Again 0."]
    assert sorted(seconds) == ["", "a boat"]


def test_a_review_does_not_apply_where_nothing_is_generated(tiny_model, tmp_path):
    flags = ["-m", tiny_model, "-d", "example:quiz", "-o", tmp_path, *methods("Refuses")]
    done = invoke("validate", *flags)
    assert (done.exit_code, "cannot apply" in done.output) == (2, True)


def test_a_timed_refusal_is_a_result(tiny_model, tmp_path):
    timed = ["--task", *tasks.passages(tmp_path / "texts.jsonl", 1), "--completion-len", 2]
    run = tasks.finished(tmp_path, "-m", tiny_model, *timed, *methods("Refuses", "Repeats"))
    assert run.samples()[["refused", "finish_reason"]].to_numpy().tolist() == [
        [True, "content_filter"],
        [False, "length"],
    ]
    assert (run.samples()["score"] > 0).all()
