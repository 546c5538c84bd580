"""The manual's recipes, run in the clients' own environment: recipes.py KEY MODEL URL...

Prints a line of JSON for each URL, with the text that each call got.
"""

import json
import os
import sys

# Otherwise LiteLLM fetches lists as it is imported, and LangChain may send traces.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
}

QUESTION = "Where is the ferry?"
ASKED = [{"role": "user", "content": QUESTION}]


def timetable(day: str) -> str:
    """The ferry's times on a day."""
    return "at dawn"


def langchain(url, key, model):
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI, OpenAI

    chat = ChatOpenAI(base_url=url, api_key=key, model=model)
    responses = ChatOpenAI(base_url=url, api_key=key, model=model, use_responses_api=True)
    asked = HumanMessage(QUESTION, name="ann")
    call = {"id": "call-1", "name": "timetable", "args": {"day": "Monday"}}
    called = [asked, AIMessage("", tool_calls=[call]), ToolMessage("dawn", tool_call_id="call-1")]
    for name, client in (("chat", chat), ("responses", responses)):
        first = client.invoke([asked])
        yield name, first.text
        yield f"{name}, second turn", client.invoke([asked, first, asked]).text
        yield f"{name}, streamed", "".join(chunk.text for chunk in client.stream(QUESTION))
        yield f"{name}, tools", client.bind_tools([timetable]).invoke(called).text
    plain = OpenAI(base_url=url, api_key=key, model=model)
    yield from zip(("batch 1", "batch 2"), plain.batch(["The ferry", "The river"]), strict=True)
    yield "completion, streamed", "".join(plain.stream("The ferry"))


def litellm(url, key, model):
    import litellm

    litellm.telemetry = False
    ours = {"model": f"openai/{model}", "api_base": url, "api_key": key}
    first = litellm.completion(**ours, messages=ASKED).choices[0].message
    yield "chat", first.content
    second = litellm.completion(**ours, messages=[*ASKED, first.model_dump(), *ASKED])
    yield "second turn", second.choices[0].message.content
    chunks = litellm.completion(**ours, messages=ASKED, stream=True)
    yield "streamed", "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    yield "responses", litellm.responses(**ours, input=QUESTION).output_text
    events = litellm.responses(**ours, input=QUESTION, stream=True)
    deltas = (event.delta for event in events if event.type == "response.output_text.delta")
    yield "responses, streamed", "".join(deltas)
    ours["model"] = f"text-completion-openai/{model}"
    yield "completion", litellm.text_completion(**ours, prompt="The ferry").choices[0].text


def inspect(url, key, model):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import generate, system_message, use_tools, user_message
    from inspect_ai.tool import ToolDef

    os.environ |= {"OPENAI_API_KEY": key, "EVALRAY_API_KEY": key}
    tool = ToolDef(_timetable, "timetable", "The ferry's times.", {"day": "A day of the week."})
    steps = [system_message("Be brief."), generate(), user_message("And when?")]
    task = Task([Sample(QUESTION)], solver=[*steps, use_tools(tool), generate()])
    for provider in ("openai", "openai-api/evalray"):
        (log,) = eval(task, f"{provider}/{model}", url, display="none", max_retries=0)
        assert log.status == "success", log.error.message
        yield provider, log.samples[0].output.completion


async def _timetable(day: str) -> str:
    return timetable(day)


if __name__ == "__main__":
    key, model, *urls = sys.argv[1:]
    for url in urls:
        said = {one.__name__: dict(one(url, key, model)) for one in (langchain, litellm, inspect)}
        print(json.dumps(said), flush=True)
