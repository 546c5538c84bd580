"""Asking a test server through the OpenAI back end."""

from contextlib import contextmanager

from evalray.methods import Message
from evalray.models import (
    Decoding,
    GenerateRequest,
    ModelSettings,
    load_model,
)
from evalray.models.prompts import Prompter
from tests.models.openai_server import (
    OpenAIServer,
)

KEY = "sk-test-4f9a1c77e2b04d5a8c3e"


def settings(url, **more):
    return ModelSettings(model="tiny", backend="openai", base_url=url, **more)


@contextmanager
def served(answer=lambda request: request.text, script=(), **more):
    with (
        OpenAIServer(answer, script) as server,
        load_model(settings(server.url, **more))[0] as model,
    ):
        yield server, model


def ask(text="Hello.", style="chat", seed=0, system=None, **decoding):
    prompt = Prompter(None).build(Message(text, system), style)
    return GenerateRequest(prompt, Decoding(**{"max_new_tokens": 8} | decoding), seed)


def result_of(answer, request=None, **more):
    with served(lambda _: answer, **more) as (_, model):
        return model.generate([request or ask()])[0]
