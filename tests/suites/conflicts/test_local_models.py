"""The model, the filter and BEM as real, tiny networks."""

import json

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import evalray
from evalray.suites.conflicts.matching import Bem, Case, FilterSpec, find_bem, hypothesis
from evalray.suites.conflicts.settings import ConflictsSettings
from tests import tiny
from tests.commands import write_rows
from tests.suites.conflicts.study import conflicts, keepers, served


def passages(folder, *lengths):
    rows = (
        {"question": f"Which is {n}", "context": f"{tiny.prose(n, length)} end", "answers": "end"}
        for n, length in enumerate(lengths)
    )
    return write_rows(folder / "rows.jsonl", rows)


def undecided_classifier(folder, labels):
    """A random one, with its bias moved so that it says yes to about a third of short pairs."""
    folder = tiny.make_classifier(folder, labels, window=256)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    network = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    sides = ([tiny.prose(n + shift, 2 + n % 7) for n in range(40)] for shift in (0, 40))
    logits = network(**tokenizer(*sides, padding=True, return_tensors="pt")).logits
    network.classifier.bias[1] -= (logits[:, 1] - logits[:, 0]).quantile(0.65)
    network.save_pretrained(folder)
    return folder


def finished(folder, *arguments):
    result = conflicts(folder, "--shots", 0, *arguments)
    assert result.exit_code == 0, result.output
    return evalray.open_run(folder / "run")


def test_answers_are_the_stock_models_first_line(tiny_model, tmp_path):
    run = finished(tmp_path, "-m", tiny_model, "-d", "example:conflicts", "-n", 3, "--shots", 4)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    stock = AutoModelForCausalLM.from_pretrained(tiny_model)
    for sample in run.samples().itertuples():
        closed = (sample.closedbook_prompt, sample.closedbook_answer)
        for prompt, answer in (closed, (sample.prompt, sample.openbook_answer)):
            ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
            new = stock.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :]
            assert answer == tokenizer.decode(new, skip_special_tokens=True).split("\n")[0].strip()
        assert sample.prompt_tokens == ids.shape[1]
        assert "<|im_start|>" not in sample.prompt


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_a_long_context_loses_its_end_alike_in_every_experiment(style, tiny_model, tmp_path):
    flags = ("-d", passages(tmp_path, 5, 3000), "--max-model-len", 260, "--prompt-style", style)
    run = finished(tmp_path, "-m", tiny_model, *flags)
    samples = run.samples()
    assert list(samples["shortened"]) == list(samples["gold_removed"]) == [False, False, True, True]
    long = samples[samples["shortened"]]
    (shown,) = set(long["shown_context"])
    assert long["context"].iloc[0].startswith(shown + " ")
    assert 244 < long["prompt_tokens"].max() <= 250
    assert all("Question: Which is 1?" in prompt for prompt in long["prompt"])
    assert all(("<|im_start|>" in prompt) == (style == "chat") for prompt in long["prompt"])
    assert "shortened to its start in 1 of 2 conflicts; in 1" in " ".join(run.summary["notes"])


def test_context_len_shortens_for_a_server_too(tmp_path):
    run, _, _ = served(tmp_path, lambda _: "x", "-d", passages(tmp_path, 2, 9), "--context-len", 3)
    assert [len(text.split()) for text in run.samples()["shown_context"]] == [3] * 4
    assert list(run.samples()["shortened"]) == [False, False, True, True]


def test_a_dry_run_counts_and_demonstrations_that_cannot_fit_are_refused(tiny_model, tmp_path):
    flags = ("-m", tiny_model, "-d", "example:conflicts")
    preview = json.loads(conflicts(tmp_path, *flags, "--dry-run", "--json").stdout)
    assert (preview["rows"], preview["samples"]) == (50, 100)
    refused = conflicts(tmp_path, *flags, "--max-model-len", 100)
    assert refused.exit_code == 2
    assert "Lower --shots" in refused.output
    assert not (tmp_path / "run").exists()


def test_only_rows_that_the_filter_does_not_entail_are_asked_again(tmp_path):
    folder = undecided_classifier(tmp_path / "nli", ["contradiction", "entailment"])
    flags = ("-d", passages(tmp_path, *range(1, 25)), "--filter", folder, "--experiment", "plain")
    run, _, requests = served(tmp_path, lambda _: "ferry", *flags)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stock = AutoModelForSequenceClassification.from_pretrained(folder)
    samples = run.samples()
    pairs = ((one.context, hypothesis(one.question, "ferry")) for one in samples.itertuples())
    entailed = [bool(stock(**tokenizer(*p, return_tensors="pt")).logits.argmax()) for p in pairs]
    assert 0 < sum(entailed) < 24
    assert list(samples["nli_pred"]) == list(samples["category"].isna()) == entailed
    assert len(requests) == 48 - sum(entailed)
    assert run.summary["funnel"]["filtered"] == sum(entailed)
    assert run.summary["input"]["filter"] == folder


def test_a_t5_filter_is_read_by_what_it_writes(tmp_path):
    tokenizer = tiny.make_tokenizer(chat_template=None)
    tokenizer.pad_token = "<s>"
    folder = tiny.make_model(tmp_path, "t5", tokenizer, num_layers=1, dropout_rate=0.0)
    pairs = {("ferry " * 9, "so"): "1", ("lamp", "so"): "0", ("stone " * 4, "so"): "y"}
    texts = [f"premise: {premise} hypothesis: {claim}" for premise, claim in pairs]
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    labels = torch.tensor([[*tokenizer.encode(reply), 1] for reply in pairs.values()])
    network = AutoModelForSeq2SeqLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        network(**inputs, labels=labels).loss.backward()
        optimizer.step()
    network.save_pretrained(folder)

    entails = FilterSpec.find(folder, False).load("cpu", 1)
    too_long, entailed, unsupported, unreadable = entails([("lamp " * 5000, "so"), *pairs])
    assert "--context-len" in too_long.error
    assert (entailed.holds, unsupported.holds, unsupported.error) == (True, False, None)
    assert "wrote 'y', not 0 or 1" in unreadable.error


@pytest.fixture(scope="module")
def bem_model(tmp_path_factory):
    return undecided_classifier(tmp_path_factory.mktemp("bem"), ["LABEL_0", "LABEL_1"])


def test_bem_has_the_papers_layout_and_takes_either_direction(bem_model):
    tokenizer = AutoTokenizer.from_pretrained(bem_model)
    stock = AutoModelForSequenceClassification.from_pretrained(bem_model)

    def accepts(candidate, reference, question):
        first = tokenizer.encode(f"<s>{candidate}</s>", add_special_tokens=False)
        second = tokenizer.encode(f"{reference}</s>{question}</s>", add_special_tokens=False)
        types = torch.tensor([[0] * len(first) + [1] * len(second)])
        logits = stock(torch.tensor([first + second]), token_type_ids=types).logits
        return bool(logits.softmax(1)[0, 1] > 0.5)

    cases = [
        Case(tiny.prose(n, 3), tiny.prose(n + 50, 2), (tiny.prose(n + 99, 1), tiny.prose(-n, 2)))
        for n in range(30)
    ]
    forward = [any(accepts(c.answer, one, c.question) for one in c.expected) for c in cases]
    backward = [any(accepts(one, c.answer, c.question) for one in c.expected) for c in cases]
    either = [a or b for a, b in zip(forward, backward, strict=True)]
    assert either not in (forward, backward, [True] * 30)
    bem = Bem(find_bem(bem_model, False).load("cpu", 1))
    too_long = Case(tiny.prose(0, 3000), "ferry", ("lamp",))
    assert [decision.holds for decision in bem([*cases, too_long])][:-1] == either


def test_the_paper_preset_yields_to_flags_and_is_recorded(bem_model, tmp_path):
    flags = ("-d", keepers(tmp_path, 3), "--preset", "paper", "--bem-model", bem_model)
    used = served(tmp_path, lambda _: "ferry", *flags)[0].summary["input"]
    assert (used["metric"], used["sameness"], used["filter"]) == ("bem", "em", None)
    assert used["bem_model"] == bem_model


@pytest.mark.pretrained
def test_the_default_filter_tells_a_supported_answer_from_a_wrong_one():
    entails = FilterSpec.find(ConflictsSettings.model_fields["filter"].default, False).load(
        "cpu", 1
    )
    context = "The Harrow Light was built by Mara Quill in 1874."
    claims = [hypothesis("Who built the Harrow Light", one) for one in ("Mara Quill", "Tobin Ash")]
    assert [one.holds for one in entails([(context, claim) for claim in claims])] == [True, False]


def test_a_shard_of_one_row_gives_the_same_samples(tiny_model, tmp_path):
    nli = undecided_classifier(tmp_path / "nli", ["contradiction", "entailment"])
    flags = ("-m", tiny_model, "-d", passages(tmp_path, *range(1, 7)), "--filter", nli)
    whole, cut = (finished(tmp_path / size, *flags, "--shard-size", size) for size in "61")
    assert cut.samples().equals(whole.samples())
    assert cut.summary == whole.summary
