"""Telling an adapter from a model, and finding its base."""

import json

import pytest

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
