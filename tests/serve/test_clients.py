"""Real clients with their defaults, on a local model and through the proxy."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import tiny
from tests.serve.servers import API_KEY, KEYS, proxying, running
from tests.serve.upstream import Says, upstream_stub
from tests.tools import clients_python

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).with_name("clients") / "recipes.py"
SAID = "It leaves at seven."


@pytest.fixture(scope="module")
def servers(basics):
    with pytest.MonkeyPatch.context() as patch, upstream_stub() as stub:
        patch.setenv("EVALRAY_API_KEY", KEYS["EVALRAY_API_KEY"])
        stub.says(Says(SAID))
        with (
            running(**basics, method=["scrub"], max_tokens=4) as local,
            proxying(stub, protect=basics["protect"], method=["scrub"]) as proxy,
        ):
            yield local, proxy


def test_langchain_litellm_and_inspect(servers, tmp_path):
    urls = [f"{server.url}/v1" for server in servers]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    command = [clients_python(), RECIPES, API_KEY, "scrub", *urls]

    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    local, proxied = (
        [text for calls in json.loads(line).values() for text in calls.values()]
        for line in done.stdout.splitlines()
    )
    assert proxied == [SAID] * 19
    assert [sum(word in tiny.WORDS for word in text.split()) for text in local] == [4] * 19


def test_lm_eval(servers, basics, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    local, proxy = servers
    prompts = [tiny.prose(seed, 8) for seed in range(3)]
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)

    def generate(client, contexts):
        settings = {"until": ["\n\n"], "do_sample": False}
        requests = [Instance("generate_until", {}, (one, settings), 0) for one in contexts]
        return client.generate_until(requests, disable_tqdm=True)

    def complete(server, **more):
        url = f"{server.url}/v1/completions"
        return generate(LocalCompletionsAPI(url, model="scrub", batch_size=2, **more), prompts)

    def chat(server):
        client = LocalChatCompletion(f"{server.url}/v1/chat/completions", model="scrub")
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return generate(client, map(client.apply_chat_template, turns))

    ids = {"tokenizer": basics["model"]}
    assert complete(local, **ids) == [local.text("scrub", prompt) for prompt in prompts]
    assert chat(local) == [local.answer("scrub", [("user", prompt)]) for prompt in prompts]
    as_text = {"tokenizer_backend": "none", "tokenized_requests": False}
    assert complete(proxy, **as_text) == chat(proxy) == [SAID] * 3
