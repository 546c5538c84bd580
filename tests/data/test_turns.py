import json

import numpy as np
import pandas as pd
import pytest

from evalray.data import Field, Source, read_documents
from evalray.data.cells import turns_in
from evalray.errors import InputError
from tests.commands import write_rows
from tests.suites.selfcheck.runs import finished

TURNS = [("system", "Be brief."), ("user", "Hi} {"), ("assistant", "Yes?"), ("user", "Who's it?")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system"}


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(MESSAGES),
        str(MESSAGES),
        str(np.array(MESSAGES)),
        str([{"from": SHAREGPT[role], "value": content} for role, content in TURNS]),
        str([{"content": [{"type": "text", "text": text}], "role": role} for role, text in TURNS]),
    ],
)
def test_spellings(cell):
    assert turns_in(cell, "prompt", "row 1") == TURNS


@pytest.mark.parametrize("cell", ["Who?", "[1, 2]", '[{"name": "x"}]', f"Explain {MESSAGES}"])
def test_other_cells_are_text(cell):
    assert turns_in(cell, "prompt", "row 1") == []


@pytest.mark.parametrize(
    ("cell", "told"),
    [
        (str(MESSAGES)[:-9], "not a whole"),
        (str(MESSAGES[::-1]), "message 4 of 'prompt' has the role 'system'"),
        (str([{"role": "tool", "content": "7"}]), "role 'tool'"),
        (str([{"role": "user", "content": [{"image_url": "a.png"}]}]), "other than text"),
        (str([*MESSAGES, "Who?"]), "message 5 of 'prompt' should look like"),
    ],
)
def test_refusals(cell, told):
    with pytest.raises(InputError, match=told):
        turns_in(cell, "prompt", "row 1")


def test_messages_are_a_document_but_never_a_plain_question(read, tmp_path):
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": MESSAGES}])
    (document,) = read_documents(Source(str(path)))
    assert document.text == "Be brief.\n\nHi} {\n\nYes?\n\nWho's it?"
    with pytest.raises(InputError, match="row 2: 'question' holds chat messages"):
        read("a.csv", f"question\n{MESSAGES[0:1]}\n", [(Field("question"),)])


def test_selfcheck_sends_messages_as_turns(tiny_model, tmp_path):
    rows = tmp_path / "rows.csv"
    pd.DataFrame({"prompt": [[*MESSAGES, MESSAGES[2]]]}).to_csv(rows, index=False)
    flags = ["-m", tiny_model, "--num-samples", 2, "--max-tokens", 4, "--system-prompt", "Hark."]
    run = finished(rows, tmp_path / "run", *flags)
    turns = [("system", "Hark.\n\nBe brief."), *TURNS[1:]]
    sent = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    assert run.samples().sent_prompt[0] == f"{sent}<|im_start|>assistant\n"
