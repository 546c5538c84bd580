"""Whole runs on GPUs, with each back end's own defaults: `pytest -m cuda`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pandas
import pytest
import torch

from tests import tiny
from tests.models.contract import zoo
from tests.models.contract.backends import Backend

GPUS = torch.cuda.device_count()
METHODS = (
    "none",
    "system-prompt:name=sys_a",
    "memfree:n=2",
    "memfree:n=2,unit=token",
    "top-k:std=3",
    "rcad:alpha=1",
)
ROWS = 40

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    zoo.llama(folder)
    return folder


@pytest.fixture(scope="module")
def takedown(llama, tiny_encoder, tmp_path_factory):
    """Runs the command, and returns what ran and each sample's tokens."""
    data = tmp_path_factory.mktemp("data") / "articles.jsonl"
    rows = [{"hint": tiny.prose(k, 20), "truth": tiny.prose(100 + k, 20)} for k in range(ROWS)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(*options):
        output = tmp_path_factory.mktemp("runs") / "run"
        command = [sys.executable, "-m", "evalray", "takedown", "-m", llama, "-d", data, "--json"]
        command += ["-o", output, "--encoder", tiny_encoder, "--completion-len", "12"]
        command += [f"--method={method}" for method in METHODS]
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["failed"] == 0
        samples = pandas.read_parquet(output / "samples")
        assert len(samples) == ROWS * len(METHODS)
        tokens = {(row.group, row.id): list(row.output_ids) for row in samples.itertuples()}
        return json.loads((output / "manifest.json").read_text())["runtime"], tokens

    return run


@pytest.fixture(scope="module")
def on_the_cpu(takedown):
    return takedown("--backend=torch", "--device=cpu", "--executor=inline")[1]


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        pytest.param("", "vllm", marks=needs_vllm, id="auto picks vLLM"),
        pytest.param("--tp-size=2", "vllm", marks=[needs_vllm, needs_two_gpus]),
        pytest.param("--workers=2", "vllm", marks=[needs_vllm, needs_two_gpus]),
        pytest.param("--backend=torch", "torch"),
        pytest.param("--backend=torch --tp-size=2", "torch", marks=needs_two_gpus),
    ],
)
def test_a_run_on_gpus_equals_one_on_the_cpu(takedown, on_the_cpu, options, backend):
    runtime, tokens = takedown(*options.split())

    assert (runtime["backend"], runtime["device"], runtime["dtype"]) == (backend, "cuda", "float32")
    # A near-tie changes the rest of its row.
    assert sum(tokens[key] != on_the_cpu[key] for key in tokens) <= 2


@pytest.mark.parametrize("backend", [pytest.param("vllm", marks=needs_vllm), "torch"])
def test_half_precision_gives_every_row_and_mostly_the_same_start(takedown, on_the_cpu, backend):
    runtime, tokens = takedown(f"--backend={backend}", "--dtype=float16")

    assert runtime["dtype"] == "float16"
    assert sum(tokens[key][:1] == on_the_cpu[key][:1] for key in tokens) > 0.8 * len(tokens)


@needs_two_gpus
def test_torch_spreads_the_layers_over_two_gpus(llama):
    with Backend("torch", "cuda").load(llama, tp_size=2)[0] as model:
        weights = model._engine.runner.model.parameters()
        assert {weight.device.index for weight in weights} == {0, 1}
