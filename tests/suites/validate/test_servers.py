"""Models behind servers, and the judge of cleanslate_qa."""

import json

import pytest

from evalray.models.openai_api import GEMINI_URL, key_variable, read_key
from evalray.suites.validate.judging import AnswerGrader
from evalray.suites.validate.settings import ValidateSettings
from tests.commands import write_rows
from tests.models.openai_server import OpenAIServer, raw, status
from tests.suites.validate.tasks import finished, validate, values_of

# By question: the right answer, the model's, and the judge's reply.
CASES = {
    "Which river?": ("the Nile", " Nile\nQuestion: more", "Yes."),
    "Which year?": ("1969", " 1996", '{"correct": "false"}'),
    "Which metal?": ("copper", " ", None),
    "Which tree?": ("oak", " an oak", "Hard to say."),
}


def answer(request):
    if request.body["model"] == "judge":
        return next(
            said for right, _, said in CASES.values() if f": {right}\n" in request.text[-60:]
        )
    return next(given for question, (_, given, _) in CASES.items() if question in request.text)


@pytest.fixture
def questions(tmp_path):
    rows = [{"question": question, "answer": case[0]} for question, case in CASES.items()]
    return write_rows(tmp_path / "qa.jsonl", rows)


def echoing(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).eval()

    def echo(request):
        ids = request.body["prompt"]
        with torch.no_grad():
            places = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        tokens = [*ids[1:], int(places[-1].argmax())]
        own = [float(place[token]) for place, token in zip(places, tokens, strict=True)]
        top = [{"best": float(place.max())} for place in places]
        logprobs = {"token_logprobs": [None, *own], "top_logprobs": [None, *top]}
        return raw(json.dumps({"choices": [{"text": "", "logprobs": logprobs}]}))

    return echo


@pytest.mark.slow
def test_a_server_that_echoes_gives_the_models_own_scores(tiny_model, task_folder, tmp_path):
    flags = ("--include-path", task_folder, "-B", "small,last_word,whole", "-n", 2)
    local = finished(tiny_model, tmp_path / "local", *flags)
    with OpenAIServer(echoing(tiny_model), [status(503, retry_after=0)]) as server:
        served = ("--base-url", f"{server.url}/completions", "--tokenizer", tiny_model)
        run = finished("served", tmp_path / "served", *flags, *served)
    assert values_of(run) == pytest.approx(values_of(local), rel=1e-4)


def test_a_server_that_does_not_echo_is_refused(tiny_model, tmp_path):
    with OpenAIServer(lambda request: "a") as server:
        result = validate(tiny_model, tmp_path, "-d", "example:quiz", "--base-url", server.url)
    assert result.exit_code
    assert "log-probabilities" in result.output


def test_the_judge_decides_and_an_unreadable_verdict_is_none(questions, tmp_path):
    with OpenAIServer(answer) as server:
        judge = ("--judge", "judge", "--judge-base-url", server.url)
        flags = ("-B", "cleanslate_qa", "-d", questions, "--base-url", server.url)
        run = finished("served", tmp_path / "run", *flags, *judge)

    assert run.samples()["score"].fillna(-1).tolist() == [1, 0, 0, -1]
    assert values_of(run) == {"cleanslate_qa.acc": pytest.approx(1 / 3)}
    assert (run.summary["empty"], run.summary["invalid"]) == (1, 1)
    asked = [one for one in server.requests if one.body["model"] == "served"]
    assert {one.text for one in asked} == {f"Question: {one}\nAnswer:" for one in CASES}
    judged = [one for one in server.requests if one not in asked]
    assert [(one.is_chat, one.body["temperature"]) for one in judged] == [(True, 0)] * 3
    assert not any("Which" in one.text for one in judged)


def test_cleanslates_variables_name_a_completion_judge(questions, tmp_path, monkeypatch):
    with OpenAIServer(answer) as server:
        monkeypatch.setenv("JUDGE_BASE_URL", f"{server.url}/completions")
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        flags = ("-B", "cleanslate_qa", "-d", questions, "-n", 1, "--base-url", server.url)
        run = finished("served", tmp_path / "run", *flags)
    assert values_of(run) == {"cleanslate_qa.acc": 1}
    assert (server.requests[-1].is_chat, server.requests[-1].body["max_tokens"]) == (False, 4)


def test_a_local_judge_that_babbles_passes_no_gate(tiny_model, questions, tmp_path):
    flags = ("-B", "cleanslate_qa", "-d", questions, "--max-tokens", 4, "--judge", tiny_model)
    gate = ("--fail-if", "cleanslate_qa.acc < 0", "--judge-max-tokens", 4, "--json")
    result = validate(tiny_model, tmp_path / "run", *flags, *gate)
    assert (result.exit_code, json.loads(result.stdout)["invalid"]) == (3, 4)


def test_open_questions_are_matched_without_case_or_spaces(tmp_path):
    right = {"Oak": " oak .", "US": '"U.S."', "1000": "1,000", "-2.5": "-2.5.", "!": " !"}
    right |= {"-7": "−7", "A": "a.", "3/4": r"$\frac{3}{4}$"}
    wrong = {"elm": "oak", "3.5": "35", "-5": "5", "1/2": "12", "2,5": "25", "C++": "C", "?": ""}
    wrong |= {"B-": "B", "-x": "x", "F#": "F"}
    rows = [{"id": f"q{one}", "question": one, "answer": one} for one in right | wrong]
    with OpenAIServer(lambda request: (right | wrong)[request.text.split()[1]]) as server:
        flags = ("-d", write_rows(tmp_path / "qa.jsonl", rows), "--base-url", server.url)
        run = finished("served", tmp_path / "run", *flags, "--prompt-style", "chat")
    scores = run.samples().set_index("id")["score"].to_dict()
    assert scores == {f"questions:q{one}": one in right for one in right | wrong}
    assert all(request.is_chat for request in server.requests)


def test_geminis_key_is_for_google_alone(monkeypatch):
    """Nothing is contacted."""
    monkeypatch.setenv("GEMINI_API_KEY", "not-a-real-key")
    values = {"model": "m", "benchmarks": "cleanslate_qa", "judge": "gemini/gemini-x"}
    grader = AnswerGrader.find(ValidateSettings.parse(values))
    judge = grader.spec.model.settings
    assert (judge.model, judge.base_url) == ("gemini-x", GEMINI_URL)
    assert key_variable(judge) == "GEMINI_API_KEY"
    monkeypatch.delenv("GEMINI_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-openai")
    assert read_key(None, judge) == ""
