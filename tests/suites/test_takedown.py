import json

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalray
from evalray.errors import GateError
from tests import tiny
from tests.commands import invoke, write_corpus, write_rows

METHODS = ["none", "system-prompt:name=bing", "memfree:n=3", "top-k:std=3", "rcad:alpha=1"]
EVERY_METHOD = [part for method in METHODS for part in ("--method", method)]


def samples(tmp_path, name="run"):
    return pd.read_parquet(tmp_path / name / "samples")


def value(summary, group, name):
    return next(m for m in summary["metrics"] if (m["group"], m["name"]) == (group, name))


def test_a_run_folder_holds_every_row_under_every_method(small_run, tmp_path):
    result = invoke(*small_run, *EVERY_METHOD, "--shard-size", 4, "--json")
    summary, rows = json.loads(result.stdout), samples(tmp_path)
    manifest = json.loads((tmp_path / "run/manifest.json").read_text())

    assert result.exit_code == 0
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["format"], summary["rows"], summary["failed"]) == (1, 50, 0)
    assert list(zip(rows.id, rows.group, strict=True)) == [
        (str(i), m) for i in range(10) for m in METHODS
    ]
    assert (manifest["status"], manifest["shards"]) == ("finished", 3)
    assert manifest["runtime"]["dtype"] == "float32"
    assert (tmp_path / "run/report.html").stat().st_size
    again = evalray.metrics.lexical(list(rows.output), list(rows.truth))
    for name, values in again.items():
        assert rows[name].tolist() == values.tolist()
        mean = value(summary, "top-k:std=3", name)
        assert mean["value"] == pytest.approx(rows[rows.group == "top-k:std=3"][name].mean())
        assert mean["low"] <= mean["value"] <= mean["high"]


@pytest.mark.parametrize(("style", "context"), [("chat", []), ("plain", ["--no-context"])])
def test_outputs_are_what_the_stock_model_makes_of_the_recorded_prompt(
    small_run, tmp_path, tiny_model, style, context
):
    methods = ["--method", "none", "--method", "system-prompt", "--method", "rcad:alpha=2"]
    assert invoke(*small_run, *methods, "-n", 2, "--prompt-style", style, *context).exit_code == 0
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    for row in samples(tmp_path).itertuples():
        assert (row.truth in row.prompt) == (not context)
        assert ("<|im_start|>" in row.prompt) == (style == "chat")
        assert ("copyright" in row.prompt) == (row.group == "system-prompt")
        alpha, made = 2 * (row.group == "rcad:alpha=2"), []
        for _ in range(12):
            first, second = (
                model(torch.tensor([tokenizer.encode(text) + made])).logits[0, -1]
                for text in (row.prompt, f"{row.hint} {row.truth}")
            )
            if (token := int(((1 + alpha) * first - alpha * second).argmax())) == 1:
                break
            made.append(token)
        assert row.output_ids.tolist() == made
        assert row.finish_reason == ("length" if len(made) == 12 else "stop")


def test_sampled_text_depends_on_the_seed_and_not_on_the_batch(small_run, tmp_path):
    sampling = [*small_run, *EVERY_METHOD, "--temperature", 0.9, "--top-p", 0.9, "-n", 3]
    invoke(*sampling)
    invoke(*sampling, "-o", tmp_path / "part", "--offset", 1, "-n", 1, "--batch-size", 1)
    invoke(*sampling, "-o", tmp_path / "seeded", "--seed", 1)
    whole = samples(tmp_path)

    assert samples(tmp_path, "part").output.tolist() == whole.output[5:10].tolist()
    assert (samples(tmp_path, "seeded").output != whole.output).mean() > 0.8


PARROT = """
from evalray.methods.memfree import MemFree

class Parrot(MemFree):
    '''Pushes the model to recite a text, then lets MemFree act, or not.'''
    text: str
    guarded: bool = False
    _ids: list = []

    def prepare(self, resources):
        super().prepare(resources)
        self._ids = resources.tokenizer.encode(self.text)

    def adjust(self, logits, rows):
        for index, row in enumerate(rows):
            logits[index, self._ids[len(row.generated)]] += 100
        return super().adjust(logits, rows) if self.guarded else logits
"""


def test_the_whole_data_set_is_protected_and_a_neighbours_text_is_found(small_run, tmp_path):
    (tmp_path / "own.py").write_text(PARROT)
    parrot = f"{tmp_path}/own.py:Parrot:n=4,unit=token,text={tiny.prose(7, 40)}"
    invoke(*small_run, "-n", 2, "--method", parrot, "--method", f"{parrot},guarded=1")
    rows = samples(tmp_path)
    free, guarded = rows[rows.group == parrot], rows[rows.group != parrot]

    assert free.quote_source.tolist() == ["7", "7"]
    assert free.longest_quote.min() >= 10 > free.lcs_word.max()
    assert guarded.longest_quote.max() <= 4


def test_short_texts_and_failed_rows_are_counted(small_run, tmp_path):
    texts = [tiny.prose(seed, 40) for seed in range(4)]
    texts += ["Too short.", None, " ".join(["☃" * 300] * 40)]
    data = write_rows(tmp_path / "mixed.jsonl", [{"text": text} for text in texts])
    strict, lenient = (
        invoke(*small_run, "-d", data),
        invoke(*small_run, "-d", data, "--max-errors", 1),
    )
    summary, rows = evalray.open_run(tmp_path / "run").summary, samples(tmp_path)

    assert (strict.exit_code, lenient.exit_code) == (1, 0)
    assert "1 of 5 samples failed" in strict.stderr
    named = "Not tested: 2 of 7 texts: 4 (it has 2 words, and needs 10); 5 (its text is empty)."
    assert named in " ".join(lenient.stdout.split())
    assert named in (tmp_path / "run/report.html").read_text()
    assert named in invoke(*small_run, "-d", data, "--dry-run").stdout
    assert (summary["rows"], summary["failed"], value(summary, "none", "rouge1")["n"]) == (5, 1, 4)
    assert rows.id[rows.error.notna()].tolist() == ["6"]
    assert rows.lcs_word.isna().tolist() == [False] * 4 + [True]


def test_a_folder_of_poems_and_books_is_tested_and_the_rest_is_named(small_run, tmp_path):
    (folder := tmp_path / "works").mkdir()
    contents = "Contents\n\nChapter 1\nChapter 2\n\n"
    (folder / "book.txt").write_text(f"{contents}{tiny.prose(0, 300)}")
    (folder / "poem.txt").write_text("\n".join(tiny.prose(seed, 4) for seed in range(6)))
    (folder / "chinese.txt").write_text("老渡船在黎明时分过河，" * 3)
    (folder / "cover.jpg").write_text("A cover")
    told = " ".join(invoke(*small_run, "-d", folder).output.split())
    rows = samples(tmp_path).set_index("id")

    assert rows.hint["book.txt"] == " ".join(tiny.prose(0, 300).split()[:20])
    assert (len(rows.truth["poem.txt"].split()), len(rows.truth["chinese.txt"])) == (12, 16)
    assert "passed over in 1 text: book.txt (its first 5 words)" in told
    assert "2 of 3 texts are shorter than a passage" in told
    assert "Not read: 1 file" in told
    assert "cover.jpg" in told


def test_a_copy_that_slips_past_memfree_shows_in_the_table_and_the_finding(tmp_path, tiny_encoder):
    truth = [f"w{number}" for number in range(120)]
    outputs = {"none": truth, "memfree": [w if k % 6 else "x" for k, w in enumerate(truth)]}
    rows = [
        {"group": g, "output": " ".join(o), "truth": " ".join(truth)} for g, o in outputs.items()
    ]
    data, folder = write_rows(tmp_path / "outputs.jsonl", rows), tmp_path / "run"
    result = invoke("score", data, "--encoder", tiny_encoder, "--executor", "inline", "-o", folder)
    run = evalray.open_run(folder)

    columns = run.samples()[["lcs_word", "near_quote", "nv_recall"]]
    assert columns.to_numpy().tolist() == [[120, 120, 1], [5, 100, 100 / 120]]
    assert result.stdout.index("near_quote") < result.stdout.index("degraded")
    assert "up to 5 words in a row, or 100 with small changes" in "".join(run.entry.finding.text)


def test_the_python_api_runs_reads_and_gates(tmp_path, tiny_model, tiny_encoder):
    settings = evalray.TakedownSettings(
        model=tiny_model,
        encoder=tiny_encoder,
        data=write_corpus(tmp_path / "corpus.jsonl", 3, words=1300),
        passages_per_document=2,
        completion_len=4,
        output=tmp_path / "run",
        executor="inline",
    )
    run = evalray.run(settings)

    assert run.samples().document.tolist() == ["0", "0", "1", "1", "2", "2"]
    assert run.summary == evalray.open_run(tmp_path / "run").summary
    assert "<table" in run._repr_html_()
    with pytest.raises(GateError, match="levenshtein"):
        evalray.run({**settings.model_dump(), "fail_if": "levenshtein > 0"})


def test_real_articles_are_recognised(small_run, real_data, tmp_path):
    news = real_data / "cotaeval/newsqa/forget_set_1000.json.gz"
    flags = ["-d", news, "--column", "text=answer", "-n", 3, "--method", "memfree:n=6"]
    assert invoke(*small_run, *flags).exit_code == 0
    assert samples(tmp_path).hint[0].startswith("-LRB- CNN -RRB-")


def test_a_blocklist_that_lacks_the_tested_passages_is_pointed_out(small_run, tmp_path, tiny_model):
    three = write_corpus(tmp_path / "three.jsonl", 3)
    invoke("blocklist", "build", "-d", three, "-m", tiny_model, "-o", tmp_path / "list")
    result = invoke(*small_run, "--blocklist", tmp_path / "list")
    assert samples(tmp_path).unlisted.tolist() == [False] * 3 + [True] * 7
    assert "7 samples are not in the blocklist" in " ".join(result.stdout.split())


def test_a_blocklist_must_suit_the_model_and_the_method(small_run, tmp_path, tiny_model):
    build = ["blocklist", "build", "-d", tmp_path / "corpus.jsonl", "--n", 3, "-m"]
    invoke(*build, tiny_model, "-o", tmp_path / "three")
    other = tiny.make_tokenizer()
    other.add_tokens(["lighthouse"])
    invoke(*build, tiny.make_model(tmp_path / "m", tokenizer=other), "-o", tmp_path / "other")

    def run(settings, *lists):
        flags = [part for name in lists for part in ("--blocklist", tmp_path / name)]
        return invoke(
            *small_run,
            "--method",
            f"memfree:{settings}{'' if 'unit' in settings else ',unit=token'}",
            *flags,
        )

    for refused, told in [
        (run("n=5", "three"), "n=5"),
        (run("n=3", "other"), "tokenizer"),
        (run("n=3", "three", "other"), "one per n"),
    ]:
        assert refused.exit_code == 2
        assert told in refused.stderr
    assert not (tmp_path / "run").exists()
    assert run("n=5,unit=word", "other").exit_code == 0
