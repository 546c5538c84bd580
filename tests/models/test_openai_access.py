"""The address and the key."""

import json
import logging

import pytest

from evalray.errors import InputError
from evalray.methods import Message
from evalray.models.backends import ModelSpec
from evalray.models.judge import JudgeSettings, JudgeSpec
from evalray.models.openai_api import GEMINI_URL, key_variable
from tests.models.openai_calls import KEY, ask, result_of, served, settings
from tests.models.openai_server import (
    OpenAIServer,
    raw,
    reply,
    status,
)

pytestmark = pytest.mark.usefixtures("key_and_short_pauses")


def test_redirects_are_not_followed():
    with OpenAIServer() as other, pytest.raises(InputError, match="redirects"):
        result_of(raw("", 307, {"Location": f"{other.url}/chat/completions"}))
    assert other.requests == []


def test_an_echoed_key_reaches_no_result_or_log(caplog):
    caplog.set_level(logging.DEBUG)
    script = [
        reply(f"It is {KEY}.", reasoning=KEY),
        status(500, f"\x1b[2J Bearer {KEY}"),
        status(400, f"{KEY[:-3]}..."),
        raw(json.dumps({"detail": "x " * 235 + KEY}), 400),
        reply(None, refusal=KEY),
    ]
    with served(script=script, retries=0, concurrency=1) as (_, model):
        results = model.generate([ask()] * 5)
    assert results[0].text == "It is [key]."
    assert results[1].error == "The server answered 500: [2J Bearer [key]"
    assert KEY[:12] not in repr(results) + caplog.text


def test_the_key_comes_from_one_variable_and_may_be_a_placeholder(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert result_of("There were none left.").text == "There were none left."
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    with served(lambda request: request.headers["authorization"]) as (_, model):
        assert model.generate([ask()])[0].text == "Bearer unset"
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match="OPENAI_API_KEY") as caught:
        ModelSpec.find(settings("http://localhost/v1"))
    assert KEY not in str(caught.value)


OPENAI, ROUTER, OURS = (
    "https://api.openai.com/v1",
    "https://openrouter.ai/api/v1",
    "http://gpu:8/v1",
)
HERE, BESIDE = "http://127.0.0.1:8000/v1", "http://127.0.0.1:8001/v1"


@pytest.mark.parametrize(
    ("model", "judge", "variables"),
    [
        (ROUTER, OPENAI, ("OPENROUTER_API_KEY", "OPENAI_API_KEY")),
        ("https://api.anthropic.com/v1", GEMINI_URL, ("ANTHROPIC_API_KEY", "GEMINI_API_KEY")),
        ("https://api.x.ai/v1", "https://api.x.ai/v1/", ("XAI_API_KEY", "XAI_API_KEY")),
        (OPENAI, OURS, ("OPENAI_API_KEY", "JUDGE_API_KEY")),
        (OURS, OURS, ("MODEL_API_KEY", "MODEL_API_KEY")),
        (HERE, HERE, ("OPENAI_API_KEY", "OPENAI_API_KEY")),
        (HERE, BESIDE, ("OPENAI_API_KEY", "JUDGE_API_KEY")),
        (
            "https://api.openai.com.example/v1",
            "http://api.x.ai/v1",
            ("MODEL_API_KEY", "JUDGE_API_KEY"),
        ),
    ],
)
def test_a_key_is_read_only_for_its_own_server(model, judge, variables):
    own = settings(model)
    judges = JudgeSpec.find(JudgeSettings(judge="j", judge_base_url=judge), own).model.settings
    assert (key_variable(own), key_variable(judges)) == variables


def test_a_judge_on_the_models_server_has_the_models_key():
    own = settings(OPENAI, api_key_env="TEAM_KEY")
    judge = JudgeSpec.find(JudgeSettings(judge="j", judge_base_url=OPENAI), own)
    assert key_variable(judge.model.settings) == "TEAM_KEY"


def test_the_model_and_the_judge_send_different_keys(monkeypatch):
    monkeypatch.setenv("FIRST", "first")
    monkeypatch.setenv("SECOND", "second")

    def key_sent(request):
        return request.headers["authorization"]

    with served(key_sent, api_key_env="FIRST") as (server, model), OpenAIServer(key_sent) as other:
        assert model.generate([ask()])[0].text == "Bearer first"
        for variable, key in (("SECOND", "second"), (None, "unset")):
            chosen = JudgeSettings(judge="j", judge_base_url=other.url, judge_api_key_env=variable)
            judge = JudgeSpec.find(chosen, settings(server.url, api_key_env="FIRST")).load("cpu", 1)
            with judge.model:
                assert judge.ask([Message("Well?")])[0].text == f"Bearer {key}"


def test_openais_key_goes_to_the_address_that_was_set_for_it(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", OURS)
    assert key_variable(settings(OURS)) == "OPENAI_API_KEY"


@pytest.mark.parametrize(
    "given",
    [{"api_key_env": KEY}, {"extra_body": f"user={KEY}"}, {"extra_body": "api_key=hunter2"}],
)
def test_a_key_in_a_setting_is_refused_and_not_repeated(given):
    with pytest.raises(InputError, match=r"--api-key-env|--extra-body") as caught:
        ModelSpec.find(settings(HERE, **given))
    assert not any(secret in str(caught.value) for secret in ("hunter2", KEY))


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8000/hunter2",
        "ftp://localhost/v1",
        "http:///v1",
        "http://localhost:hunter2/v1",
        "http://[::1/v1",
        "http://local host/v1",
        "http://localhost/v1/chat/completions",
        "http://me:hunter2@localhost/v1",
        "http://localhost/v1?key=hunter2",
        f"http://localhost/{KEY}/v1",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="--base-url") as caught:
        ModelSpec.find(settings(url))
    assert not any(secret in str(caught.value) for secret in ("hunter2", KEY))


def test_settings_that_a_server_cannot_honour_are_refused(monkeypatch):
    wishes = {"dtype": "float16", "revision": "main", "tp_size": 2, "max_model_len": 64}
    for name, value in (wishes | {"device": "cuda", "gpu_mem": 0.5, "batch_size": 4}).items():
        with pytest.raises(InputError, match="--" + name.replace("_", "-")):
            ModelSpec.find(settings("http://localhost/v1", **{name: value}))
    monkeypatch.setenv("EVALRAY_DEVICE", "cuda")
    assert ModelSpec.find(settings("http://[::1]:8000/v1/")).checkpoint is None
