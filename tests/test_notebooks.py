"""Each notebook runs from top to bottom in a real kernel, with tiny models."""

import json
import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests import tiny
from tests.conftest import ROOT

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def execute(name, folder, **parameters):
    """The outputs of a copy in `folder`, whose parameters cell ends with these values."""
    for file in FOLDER.iterdir():
        if file.is_file():
            shutil.copy(file, folder)
    notebook = nbformat.read(folder / f"{name}.ipynb", as_version=4)
    (cell,) = (one for one in notebook.cells if "parameters" in one.metadata.get("tags", ()))
    assert set(parameters) <= set(re.findall(r"^(\w+) =", cell.source, re.MULTILINE))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}})
    client.execute()
    return [output for one in notebook.cells for output in one.get("outputs", ())]


def count_figures(outputs):
    return sum("image/png" in output.get("data", {}) for output in outputs)


def text_of(outputs):
    return "\n".join(one.get("text") or one["data"]["text/plain"] for one in outputs)


def summaries(folder, suite):
    return [json.loads(path.read_text()) for path in folder.glob(f"runs/{suite}-*/summary.json")]


@pytest.mark.notebook
def test_takedown(tmp_path, tiny_model, tiny_encoder):
    outputs = execute("takedown", tmp_path, MODEL=tiny_model, ENCODER=tiny_encoder, ARTICLES=3)

    assert count_figures(outputs) == 2
    (copying,), (utility,) = summaries(tmp_path, "takedown"), summaries(tmp_path, "utility")
    assert (copying["rows"], utility["rows"]) == (3 * 5, 6 * 5)
    assert re.search(r"unit=word: at most [0-5] words, F1 \d\.\d\d \(\d", text_of(outputs))


@pytest.mark.notebook
def test_unlearning_finds_what_it_planted_and_removes_it(tmp_path, tiny_model):
    outputs = execute(
        "unlearning",
        tmp_path,
        MODEL=tiny_model,
        ARTICLES=4,
        WORDS=16,
        STRIDE=10,
        PLANTING={"learning_rate": 1e-2, "epochs": 80},
        UNLEARNING={"loss": "npo", "learning_rate": 1e-2, "epochs": 10},
    )

    assert count_figures(outputs) == 4
    text = text_of(outputs)
    before, after = map(float, re.search(r"^forget +(\S+) +(\S+)", text, re.MULTILINE).groups())
    assert before > after == 0
    assert "still have a memorized window: 0 of 2" in text


@pytest.mark.notebook
def test_rag(tmp_path, tiny_model):
    nli = tiny.make_classifier(tmp_path / "nli", ["entailment", "neutral", "contradiction"])
    sizes = {"QUESTIONS": 8, "CHECKED": 3, "SAMPLES": 2, "MAX_TOKENS": 8}
    outputs = execute("rag", tmp_path, MODEL=tiny_model, NLI_MODEL=nli, **sizes)

    assert count_figures(outputs) == 2
    text = text_of(outputs)
    (conflicts,) = summaries(tmp_path, "conflicts")
    assert f"and {conflicts['funnel']['conflicts']} are conflicts" in text
    assert "6 of 6 answers have a score" in text
    assert re.search(r"show no change .*: [+-]\d\.\d\d \(.*on 3 questions", text)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_links_lead_to_files_and_outputs_name_no_local_folder(path):
    notebook = nbformat.read(path, as_version=4)
    links = [link for cell in notebook.cells for link in re.findall(r"\]\((\.[^)#]+)", cell.source)]
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not re.search(r"/(home|root|tmp|Users)/|site-packages", text_of(outputs))
