from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import pytest

from evalray.methods import Message, Method
from evalray.models import Decoding, GenerateRequest, Model, ModelSettings, load_model
from evalray.models.prompts import Prompter
from evalray.models.tokenizer import Tokenizer, load_tokenizer
from tests.models.contract import reference, zoo
from tests.models.contract.backends import LOCAL_BACKENDS, Backend
from tests.models.openai_server import OpenAIServer, model_answers


@dataclass
class Subject:
    """A model under test. `tokenizer` is there for the test, even where the model is a server."""

    folder: str
    model: Model
    prompter: Prompter
    tokenizer: Tokenizer

    @property
    def network(self):
        return reference.network(self.folder)

    def request(self, text, count=12, style="plain", method=None, seed=0, **decoding):
        method = method or Method()
        prompt = self.prompter.build(method.rewrite(Message(text)), style)
        return GenerateRequest(prompt, Decoding(count, **decoding), seed, method)

    def ask(self, *arguments, **options):
        return self.model.generate([self.request(*arguments, **options)])[0]

    def greedy_text(self, ids, count):
        generated = reference.greedy(self.network, ids, count, self.tokenizer.end_ids)
        return self.tokenizer.decode(generated)

    def assert_greedy(self, requests, results, **method):
        for request, result in zip(requests, results, strict=True):
            reference.assert_greedy(self.network, self.tokenizer, request, result, **method)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        getattr(zoo, name)(folder)
        return str(folder)

    return build


@pytest.fixture(scope="session")
def load_shared(folder_of):
    """Loads each model once per back end, since vLLM is slow to start."""
    with ExitStack() as stack:

        @cache
        def load(backend, name, **settings):
            folder = folder_of(name)
            if backend.name == "openai":
                url = stack.enter_context(OpenAIServer(model_answers(folder))).url
                model, prompter = load_model(
                    ModelSettings(model=name, backend="openai", base_url=url, **settings)
                )
            else:
                model, prompter = backend.load(folder, **{"batch_size": 16} | settings)
            stack.enter_context(model)
            return Subject(folder, model, prompter, prompter.tokenizer or load_tokenizer(folder))

        yield load


@pytest.fixture(params=LOCAL_BACKENDS, ids=str)
def backend(request):
    return request.param.prepare(request.config)


@pytest.fixture
def load(backend, load_shared):
    """A model of the zoo, on each back end that has its logits."""
    return lambda name, **settings: load_shared(backend, name, **settings)


@pytest.fixture(params=[*LOCAL_BACKENDS, Backend("openai")], ids=str)
def load_anywhere(request, load_shared):
    """Like `load`, and behind an OpenAI-style server too."""
    backend = request.param.prepare(request.config)
    return lambda name, **settings: load_shared(backend, name, **settings)
