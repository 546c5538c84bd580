"""Stand-ins for hosted services, which reject and reason as public reports show them to."""

import json

from tests.models.openai_server import raw, reply, status

_NOT_OPENAIS = ("repetition_penalty", "chat_template_kwargs", "top_k", "min_p")


def _write(request, text, reasoning, counted_apart=False, told=True):
    """A word is a token. The reasoning comes first, and takes its share of the limit."""
    limit = request.body.get("max_completion_tokens") or request.body["max_tokens"]
    thought = min(reasoning, limit)
    words = text.split(" ")[: limit - thought]
    usage = {"prompt_tokens": 10, "total_tokens": 10 + thought + len(words)}
    usage["completion_tokens"] = len(words) + (0 if counted_apart else thought)
    if told:
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    written = " ".join(words)
    return reply(written, "stop" if written == text else "length", usage=usage)


def claude_4(request, text):
    if {"temperature", "top_p"} <= request.body.keys():
        return status(400, "`temperature` and `top_p` cannot both be specified for this model.")
    return _write(request, text, 0, told=False)


def claude_5(request, text):
    for name in ("temperature", "top_p", "top_k"):
        if name in request.body:
            return status(400, f"`{name}` is deprecated for this model.")
    return _write(request, text, 198, told=False)


def gpt_5(request, text):
    body = request.body
    for name in (name for name in _NOT_OPENAIS if name in body):
        return status(400, f"Unknown parameter: '{name}'.", error_code="unknown_parameter")
    if "max_tokens" in body:
        advice = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return status(400, advice, error_code="unsupported_parameter")
    for name, taken in (("temperature", [1]), ("reasoning_effort", ["minimal", "low"])):
        if body.get(name, taken[0]) not in taken:
            said = f"Unsupported value: '{name}' does not support {body[name]!r} with this model."
            return status(400, said, error_code="unsupported_value")
    for name in ("top_p", "stop", "presence_penalty", "frequency_penalty"):
        if name in body:
            said = f"Unsupported parameter: '{name}'."
            return status(400, said, error_code="unsupported_parameter")
    return _write(request, text, 64)


def gemini_pro(request, text):
    def error(message):
        return raw(json.dumps([{"error": {"code": 400, "message": message}}]), 400)

    if unknown := [name for name in (*_NOT_OPENAIS, "seed") if name in request.body]:
        return error("\n".join(f'Unknown name "{name}": Cannot find field.' for name in unknown))
    if request.body.get("reasoning_effort") == "none":
        return error("Budget 0 is invalid. This model only works in thinking mode.")
    if request.body.get("reasoning_effort") == "minimal":
        return error("Thinking level MINIMAL is not supported for this model.")
    return _write(request, text, 3000, counted_apart=True, told=False)


def grok(request, text):
    for name in ("presencePenalty", "frequencyPenalty", "stop", "reasoningEffort"):
        if name.lower() in (field.replace("_", "") for field in request.body):
            said = {"code": "invalid-argument", "error": f"Does not support parameter {name}."}
            return raw(json.dumps(said), 400)
    return _write(request, text, 150, counted_apart=True)


SERVICES = (claude_4, claude_5, gpt_5, gemini_pro, grok)
