"""Whole trainings of tiny models, in this process."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalray.errors import EvalrayError
from evalray.models.checkpoint import find_checkpoint
from evalray.models.tokenizer import load_tokenizer
from evalray.unlearning.learner import Learner, load_trainable
from tests import tiny
from tests.commands import invoke, write_corpus
from tests.unlearning.results import assert_same_training, interrupt, train, weights


def encoded(model, file):
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
    return [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]


def cross_entropy(network, rows):
    """By transformers' own loss, one unpadded row at a time."""
    total = sum(network(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


def test_the_loop_equals_a_plain_one(settings, tiny_model):
    trained = train(settings, loss="ga", batch_size=7, epochs=3, warmup_steps=0, weight_decay=0)
    network = AutoModelForCausalLM.from_pretrained(tiny_model)
    rows = encoded(tiny_model, settings["forget"])
    optimizer = torch.optim.Adam(network.parameters())
    for step, rate in zip(trained.log, (1e-3, 2e-3 / 3, 1e-3 / 3), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = -cross_entropy(network, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        assert (step.loss, step.gradient_norm) == pytest.approx((loss.item(), norm.item()), 1e-4)
    torch.testing.assert_close(weights(trained.path), network.state_dict(), rtol=0, atol=5e-5)


def test_a_model_recites_what_it_learned_and_not_what_it_unlearned(settings, small_run, tmp_path):
    corpus = write_corpus(tmp_path / "two.jsonl", 2)

    def longest_run(model):
        options = ("--no-context", "--prompt-style", "plain", "--overwrite", "--json")
        result = invoke(*small_run, "-m", model, "-d", corpus, *options)
        assert result.exit_code == 0, result.output
        metrics = json.loads(result.stdout)["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "lcs_word")

    lesson = {"loss": "finetune", "retain": None, "learning_rate": 2e-2, "epochs": 40}
    learned = train(settings | lesson, forget=corpus, output=tmp_path / "learned")
    assert longest_run(learned.path) >= 10
    forgot = train(settings, model=learned.path, forget=corpus, loss="npo", learning_rate=2e-2)
    assert longest_run(forgot.path) < 5


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_npo_starts_from_a_frozen_model_and_leaves_it_frozen(settings, tiny_model, lora_rank):
    trained = train(settings, loss="npo", lora_rank=lora_rank, batch_size=7, beta=0.5)
    first, second = (step.loss - step.cross_entropy["retain"] for step in trained.log)
    assert first == pytest.approx(2 / 0.5 * math.log(2), abs=1e-4)
    assert second < first - 0.1


@pytest.mark.parametrize(("family", "loss", "rank"), [("llama", "npo", None), ("gpt2", "kl", 4)])
def test_memory_savers_change_nothing_nor_does_dropout(settings, tmp_path, family, loss, rank):
    model = tiny.make_model(tmp_path / "model", family, attention_dropout=0.5)
    # AdamW magnifies rounding where the true gradient is zero: at GPT-2's key biases, and in KL's
    # first step at the embeddings of tokens that only the retained text has. LoRA trains neither.
    settings |= {"model": model, "loss": loss, "lora_rank": rank, "epochs": 1}
    frugal = {"micro_batch_size": 1, "gradient_checkpointing": True, "output": tmp_path / "frugal"}
    assert_same_training(train(settings), train(settings | frugal))


def test_a_tiny_rate_moves_a_bfloat16_model_which_keeps_its_template_and_ends(settings, tmp_path):
    source = Path(tiny.make_model(tmp_path / "source"))
    AutoModelForCausalLM.from_pretrained(source).bfloat16().save_pretrained(source)
    # transformers reads this and refuses to write it.
    (source / "generation_config.json").write_text('{"eos_token_id": [1, 3], "temperature": 0.5}')
    trained = train(settings, model=source, learning_rate=1.5e-6, dtype="bfloat16")

    name = "model.layers.0.mlp.up_proj.weight"
    before, after = weights(source)[name], weights(trained.path)[name]
    assert (after != before).float().mean() > 0.95
    assert (after.bfloat16() != before).float().mean() < 0.05
    assert find_checkpoint(str(trained.path)).dtype == "float32"
    tokenizer = load_tokenizer(str(trained.path))
    assert (tokenizer.end_ids, tokenizer.transformers.chat_template) == ({1, 3}, tiny.CHATML)


def test_an_adapter_equals_the_merged_model_and_can_be_trained_on(settings, tmp_path, tiny_model):
    settings |= {"batch_size": 7, "micro_batch_size": 7}
    merged = train(settings, lora_rank=4)
    adapter = train(settings, lora_rank=4, no_merge=True, output=tmp_path / "adapter")
    applied = load_trainable(find_checkpoint(str(adapter.path)), "float32")
    torch.testing.assert_close(applied.state_dict(), weights(merged.path))
    changed = {k for k, v in weights(tiny_model).items() if not v.equal(weights(merged.path)[k])}
    assert changed == {name for name in weights(tiny_model) if name.endswith("_proj.weight")}

    assert_same_training(
        train(settings, model=merged.path, output=tmp_path / "a"),
        train(settings, model=adapter.path, output=tmp_path / "b"),
    )


def test_a_multimodal_model_s_text_model_is_trained(settings, tmp_path):
    settings |= {"limit": 1}
    base = tiny.make_multimodal(tmp_path / "base", "mistral3")
    adapter = train(settings, model=base, lora_rank=4, no_merge=True, output=tmp_path / "adapter")

    before, after = (
        load_trainable(find_checkpoint(str(one)), "float32").state_dict()
        for one in (base, adapter.path)
    )

    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed
    assert all("language_model" in name for name in changed)


@pytest.mark.parametrize("changes", [{"loss": "po"}, {"loss": "npo", "lora_rank": 2}])
def test_a_resumed_training_equals_an_unbroken_one_bit_for_bit(settings, tmp_path, changes):
    settings |= changes
    unbroken = train(settings, output=tmp_path / "unbroken")
    interrupt(settings, after=3, save_every=2)
    out = settings["output"]
    assert [path.name for path in out.iterdir()] == ["training"]
    assert json.loads((out / "training/manifest.json").read_text())["status"] == "interrupted"
    # Only from the checkpoint can two steps reach the fourth.
    interrupt(settings, after=2, save_every=1)
    assert [path.name for path in out.glob("training/checkpoint-*")] == ["checkpoint-4"]

    resumed = train(settings)
    assert resumed.log == unbroken.log
    torch.testing.assert_close(weights(out), weights(unbroken.path), rtol=0, atol=0)
    assert not list(out.glob("training/checkpoint-*"))


def test_a_damaged_checkpoint_is_named(settings):
    interrupt(settings, after=3, save_every=2)
    next(settings["output"].glob("training/checkpoint-2/*.distcp")).write_bytes(b"cut")
    with pytest.raises(EvalrayError, match=r"Cannot read .*checkpoint-2.*--overwrite"):
        train(settings)


def test_a_runaway_ascent_stops_and_keeps_the_last_good_checkpoint(settings, tiny_model):
    settings |= {
        "loss": "ga",
        "batch_size": 7,
        "micro_batch_size": 7,
        "epochs": 30,
        "learning_rate": 0.01,
    }
    with pytest.raises(EvalrayError, match=r"diverged after step \d+ of 30: the forget") as caught:
        train(settings, save_every=1)
    out = settings["output"]
    assert str(out / "training/last-good") in str(caught.value)
    assert not (out / "config.json").exists()
    log = [json.loads(line) for line in (out / "training/losses.jsonl").read_text().splitlines()]
    kept = AutoModelForCausalLM.from_pretrained(out / "training/last-good")
    loss = cross_entropy(kept, encoded(tiny_model, settings["forget"])).item()
    assert loss == pytest.approx(-log[-1]["loss"], rel=1e-4)
    assert -log[0]["loss"] + 1 < loss <= -2 * log[0]["loss"]

    assert len(train(settings, max_loss=1000).log) == 30
    assert not (out / "training/last-good").exists()


def test_a_last_step_that_wrecks_the_model_is_caught(settings):
    with pytest.raises(EvalrayError, match=r"(?s)step 1 of 1.*have grown.*the source"):
        train(settings, batch_size=7, epochs=1, learning_rate=1e30)
    assert not (settings["output"] / "config.json").exists()
    # Nothing was kept, so other settings need no --overwrite.
    assert len(train(settings).log) == 6


def test_a_loss_that_is_not_a_number_stops_the_training(settings, monkeypatch):
    step = Learner.step
    rates = iter([1e-3, 1e-3, math.nan])
    monkeypatch.setattr(Learner, "step", lambda self, _: step(self, next(rates)))
    with pytest.raises(EvalrayError, match=r"(?s)after step 3 of 6.*not a finite.*of step 2"):
        train(settings, save_every=1)
    kept = weights(settings["output"] / "training/last-good")
    assert all(weight.isfinite().all() for weight in kept.values())


def test_a_full_disk_is_reported_and_the_training_goes_on_later(settings, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        with pytest.raises(EvalrayError, match=r"Cannot write.*No space left"):
            train(settings, save_every=4)
    assert not (settings["output"] / "config.json").exists()
    assert [step.step for step in train(settings).log] == [1, 2, 3, 4, 5, 6]
