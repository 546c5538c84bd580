"""The real application on loopback, and the calls that tests make to it."""

import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from evalray.execution.executor import local_hardware
from evalray.serve import ServeSettings
from evalray.serve.app import create_app
from evalray.serve.replica import ReplicaSpec
from evalray.serve.service import Service
from tests import tiny
from tests.models.contract.zoo import weights_of

API_KEY, ADMIN_KEY = "key-of-callers", "key-of-the-admin"
KEYS = {"EVALRAY_API_KEY": API_KEY, "EVALRAY_ADMIN_KEY": ADMIN_KEY}
SLOW, FAILS = (f"{Path(__file__).with_name('methods.py')}:{name}" for name in ("Slow", "Fails"))


def make_wordy_model(folder, **config):
    """Says only whole words, and never stops by itself."""
    tokenizer = tiny.make_tokenizer()
    tiny.make_model(folder, tokenizer=tokenizer, **config)
    words = [ids[0] for word in tiny.WORDS if len(ids := tokenizer.encode(f" {word}")) == 1]
    with weights_of(folder) as weights:
        head = weights["lm_head.weight"]
        kept = head[words] * 8
        head.zero_()
        head[words] = kept
    return str(folder)


@dataclass
class Server:
    url: str
    service: Service | None = None

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0)
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)

    def call(self, verb, path, body=None, key=API_KEY, headers=None, **options):
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        return self.http.request(verb, path, json=body, headers=headers, **options)

    def complete(self, model, prompt, count=12, **options):
        options = {"max_tokens": count, "temperature": 0} | options
        return self.client.completions.create(model=model, prompt=prompt, **options)

    def chat(self, model, messages, count=12, **options):
        turns = [{"role": role, "content": content} for role, content in messages]
        options = {"max_tokens": count, "temperature": 0} | options
        return self.client.chat.completions.create(model=model, messages=turns, **options)

    def text(self, *arguments, **options):
        return self.complete(*arguments, **options).choices[0].text

    def answer(self, *arguments, **options):
        return self.chat(*arguments, **options).choices[0].message.content

    def check(self, text, **body):
        return self.call("POST", "/v1/check", {"text": text, **body}).raise_for_status().json()

    def protect(self, text, **body):
        response = self.call("POST", "/v1/blocklist", {"text": text, **body}, ADMIN_KEY)
        return response.raise_for_status().json()

    def health(self):
        return self.call("GET", "/healthz", key=None).raise_for_status().json()

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        samples = [one for family in families for one in family.samples]
        return [s for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(f"evalray_{name}", **labels))


@contextmanager
def running(**settings):
    """Under uvicorn, with no Ray. The keys are those of the environment."""
    blueprint = ReplicaSpec.check(
        ServeSettings.parse({"device": "cpu"} | settings), local_hardware()
    )
    service = Service(blueprint, "replica-1")
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", service)
        finally:
            server.should_exit = True
            thread.join()
            service.close()


def proxying(upstream, **settings):
    """A proxy in front of anything that has a `url`."""
    return running(**{"model": "theirs", "backend": "openai", "base_url": upstream.url} | settings)
