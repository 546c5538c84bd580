"""An OpenAI-style server on loopback that can be told to misbehave.

    with OpenAIServer(lambda request: "Hello.", script=[status(429, retry_after=1)]) as server:
        ...  # the base URL is server.url

An answer is a string, a `reply(...)`, or one of the faults below. The first requests get the
answers in `script`, in order, and the rest get `answer(request)`.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    time: float

    @property
    def is_chat(self):
        return self.path.endswith("/chat/completions")

    @property
    def text(self):
        """The prompt, or the last turn."""
        return self.body["messages"][-1]["content"] if self.is_chat else self.body["prompt"]


def _completion(request, content, finish_reason="stop", usage=None, **message):
    choice = {"index": 0, "finish_reason": finish_reason}
    if request.is_chat:
        choice["message"] = {"role": "assistant", "content": content, **message}
    else:
        choice["text"] = content
    return json.dumps({"model": request.body["model"], "choices": [choice], "usage": usage})


def reply(content, finish_reason="stop", **more):
    """A well-formed reply. `more` is `usage`, or fields of the message such as `refusal`."""
    return lambda line: line.send(200, _completion(line.asked, content, finish_reason, **more))


def raw(body, code=200, headers=None):
    return lambda line: line.send(code, body, headers)


def status(code, message="Something went wrong.", retry_after=None, error_code=None):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return raw(json.dumps({"error": {"message": message, "code": error_code}}), code, headers)


null_content = reply(None)


def half_reply(line):
    """Promises a whole body, sends half and hangs up."""
    body = _completion(line.asked, "Never seen whole.").encode()
    line.start(200, len(body))
    line.wfile.write(body[: len(body) // 2])
    line.close_connection = True


def drop(line):
    line.close_connection = True


def hang(line):
    line.server.closing.wait()
    line.close_connection = True


def trickle(line):
    """Never silent for long, and never done."""
    line.start(200, 10**9)
    while not line.server.closing.wait(0.02):
        line.wfile.write(b" ")
    line.close_connection = True


class _Line(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if len(content) < length:
            return drop(self)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.asked = Request(self.path, headers, json.loads(content), time.time())
        answer = self.server.choose_answer(self.asked)
        return (reply(answer) if isinstance(answer, str) else answer)(self)

    def start(self, code, length, headers=None):
        self.send_response(code)
        usual = {"Content-Type": "application/json", "Content-Length": str(length)}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def send(self, code, body, headers=None):
        self.start(code, len(body.encode()), headers)
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class OpenAIServer(ThreadingHTTPServer):
    """`requests` lists what came in; `peak` is the most calls of `answer` at one time."""

    request_queue_size = 128

    def __init__(self, answer=lambda request: request.text, script=()):
        super().__init__(("127.0.0.1", 0), _Line)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.script = answer, list(script)
        self.requests, self.peak, self._open = [], 0, 0
        self.closing, self._lock = threading.Event(), threading.Lock()

    def choose_answer(self, request):
        with self._lock:
            self.requests.append(request)
            if request.path not in ("/v1/chat/completions", "/v1/completions"):
                return status(404, "Not Found")
            if self.script:
                return self.script.pop(0)
            self._open += 1
            self.peak = max(self.peak, self._open)
        try:
            return self.answer(request)
        finally:
            with self._lock:
                self._open -= 1

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def model_answers(folder):
    """An `answer` function over a transformers model: greedy, or sampling from the seed."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    lock = threading.Lock()

    def generate(request):
        body = request.body
        if request.is_chat:
            inputs = tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        else:
            inputs = tokenizer(body["prompt"], return_tensors="pt")
        start, limit = inputs["input_ids"].shape[1], body["max_tokens"]
        if start + limit > model.config.max_position_embeddings:
            return status(400, "The prompt is longer than the model's context.")
        options = {"do_sample": body["temperature"] > 0, "pad_token_id": tokenizer.eos_token_id}
        if options["do_sample"]:
            options |= {"temperature": body["temperature"], "top_p": body["top_p"], "top_k": 0}
        torch.manual_seed(body["seed"])
        ids = model.generate(inputs["input_ids"], max_new_tokens=limit, **options)[0, start:]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        cut = min((text.find(stop) for stop in body.get("stop", ()) if stop in text), default=None)
        stopped = cut is not None or ids[-1] == tokenizer.eos_token_id
        return reply(text[:cut], "stop" if stopped else "length")

    def answer(request):
        with lock:
            return generate(request)

    return answer
