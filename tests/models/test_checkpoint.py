"""Telling an adapter from a model, finding its base, and finding a precision."""

import json

import pytest
import torch
from safetensors.torch import save_file

from evalray.errors import InputError
from evalray.models.checkpoint import find_checkpoint


def write_adapter(folder, base):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (folder / "adapter_model.safetensors").touch()
    return folder


def test_an_adapter_saved_with_a_copy_of_the_config_is_still_an_adapter(tmp_path, tiny_model):
    folder = write_adapter(tmp_path / "adapter", tiny_model)
    (folder / "config.json").write_text('{"model_type": "llama"}')

    checkpoint = find_checkpoint(str(folder))

    assert (checkpoint.weights.location, checkpoint.adapter.location) == (tiny_model, str(folder))


@pytest.mark.parametrize("base", ["first", "second/"])
def test_an_adapter_on_an_adapter_is_refused(tmp_path, tiny_model, base):
    write_adapter(tmp_path / "first", tiny_model)
    second = write_adapter(tmp_path / "second", f"{tmp_path}/{base}")

    with pytest.raises(InputError, match="is an adapter too"):
        find_checkpoint(str(second))


def test_a_cached_adapter_is_found_offline(tmp_path, tiny_model, monkeypatch):
    cached, commit = tmp_path / "models--harbour--adapter", "c0ffee" + "0" * 34
    write_adapter(cached / "snapshots" / commit, tiny_model)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert find_checkpoint("harbour/adapter").adapter.revision == commit
    with pytest.raises(InputError, match="not cached"):
        find_checkpoint("harbour/other")


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("declared", "saved", "expected"),
    [
        # As gpt-oss is saved.
        (None, (torch.uint8, torch.bfloat16), "bfloat16"),
        (None, (torch.float16, torch.int64), "float16"),
        (None, (torch.bfloat16, torch.float32), "float32"),
        (None, (torch.bfloat16, torch.float16), "float32"),
        ("float32", (torch.bfloat16,), "float32"),
    ],
)
def test_a_config_without_a_dtype_has_that_of_its_weights(
    tmp_path, is_sharded, declared, saved, expected
):
    name = "model-00001-of-00001.safetensors" if is_sharded else "model.safetensors"
    weights = {str(dtype): torch.zeros(2, dtype=dtype) for dtype in saved}
    save_file(weights, tmp_path / name)
    if is_sharded:
        index = {"weight_map": dict.fromkeys(weights, name)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps({"dtype": declared}))
    checkpoint = find_checkpoint(str(tmp_path))

    assert checkpoint.dtype == expected
    (tmp_path / name).write_text("damaged")
    assert checkpoint.dtype == "float32"
