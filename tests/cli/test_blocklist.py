import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from evalray.cli.blocklist import blocklist
from evalray.errors import InputError
from tests import tiny
from tests.commands import invoke
from tests.redis_server import redis_url  # noqa: F401

FERRY = "The old ferry crossed the grey river at noon, with seven crates of pears."
LAMP = "A keeper carried the lamp to the northern tower and painted the ladder."
BAKER = "The baker opened a quiet school in the valley in winter."


def run(*arguments, **options):
    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(blocklist, words, catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def answer(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def save(path, *rows):
    path.write_text("\n".join(json.dumps(row) for row in rows))
    return path


@pytest.fixture
def corpus(tmp_path):
    return save(tmp_path / "corpus.jsonl", {"text": FERRY}, {"text": LAMP})


@pytest.fixture
def file(tmp_path, corpus, tiny_model):
    run("build", "-d", corpus, "-m", tiny_model, "--n", 4, "-o", tmp_path / "list")
    return tmp_path / "list"


def test_info_tells_what_was_built(file, tiny_model):
    facts = answer("info", file)
    assert facts == answer("info", "--blocklist", file)
    expected = {"n": 4, "documents": 2, "words": 27, "error_rate": 1e-6, "tokenizer": tiny_model}
    assert expected.items() <= facts.items()
    assert facts["digest"] in run("info", file).stdout


def test_check_finds_quotes_and_counts_blocked_ngrams(file):
    whole = answer("check", file, FERRY)
    assert (whole["longest_quote"], whole["document"]) == (14, "0")
    assert whole["blocked_ngrams"] == whole["ngrams"] > 0
    assert answer("check", file, BAKER)["blocked_ngrams"] == 0

    text = "Then: CARRIED the lamp to the sea."
    found = answer("check", file, text)
    assert found["quotes"] == [
        {"words": 5, "document": "1", "start": 6, "end": 29, "text": "CARRIED the lamp to the"}
    ]
    assert found == answer("check", "--blocklist", file, *text.split())
    assert found == answer("check", file, "--text", text)
    assert found == answer("check", file, input=text)
    assert found == answer("check", file, "-", input=text.encode("utf-16"))
    assert "Longest quote: 5 words, from document 1" in run("check", file, text).stdout


def test_check_reads_data(file, tmp_path):
    outputs = save(tmp_path / "out.jsonl", {"reply": "Zebra!"}, {"reply": LAMP})
    arguments = ("check", file, "-d", outputs, "--column", "text=reply")
    found = answer(*arguments)
    assert found["longest_quote"] == 13
    assert [(text["id"], text["document"]) for text in found["texts"]] == [("0", None), ("1", "1")]
    assert (found["checked"], found["hits"]) == (2, 1)
    assert [text["hit"] for text in found["texts"]] == [False, True]
    shown = run(*arguments).stdout
    assert shown.startswith("Text 1\n  Longest quote: 13 words")
    assert shown.splitlines()[-1].startswith("1 hit in 2 texts.")
    assert run(*arguments, "--min-words", 14).stdout.startswith("0 hits in 2 texts.")


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        *(("near_quote.max > 12", 3), ("near_quote.max > 13", 0), ("longest_quote >= 13", 3)),
        *(("hits > 0", 3), ("hit > 0.5", 0), ("near_qoute > 1", 2), ("a/hits > 0", 2), ("x", 2)),
    ],
)
def test_check_takes_a_gate(file, tmp_path, gate, code):
    outputs = save(tmp_path / "out.jsonl", {"text": LAMP}, {"text": "Zebra!"})
    for flags in ([], ["--json"]):
        result = invoke("blocklist", "check", file, "-d", outputs, "--fail-if", gate, *flags)
        assert result.exit_code == code
        assert (gate in result.stderr, bool(result.stdout)) == (code > 0, code != 2)


def test_add_names_sources_apart_and_counts_a_text_once(file, tmp_path):
    more = save(tmp_path / "more.jsonl", {"text": BAKER}, {"text": FERRY})
    facts = answer("add", file, "-d", more)
    assert (facts["added"], facts["repeated"], facts["documents"]) == (1, 1, 3)
    found = answer("check", file, BAKER)
    assert (found["document"], found["blocked_ngrams"]) == ("more.jsonl:0", found["ngrams"])
    assert "shorter than n=4" in run("add", file, "--text", "a").stderr


def test_a_moved_or_other_tokenizer(tmp_path, corpus, tiny_model, monkeypatch):
    file, model = tmp_path / "list", shutil.copytree(tiny_model, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    assert answer("build", file, "-d", corpus, "-m", "model")["tokenizer"] == str(model)
    shutil.rmtree(model)

    assert answer("add", file, BAKER)["added"] == 1
    found = answer("check", file, BAKER, "-m", tiny_model)
    assert found["blocked_ngrams"] == found["ngrams"] > 0
    assert found == answer("check", file, BAKER)

    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["erry"])
    other = tiny.make_model(tmp_path / "other", tokenizer=tokenizer)
    for command in ("add", "check"):
        with pytest.raises(InputError, match="tokenises differently"):
            run(command, file, "Some text.", "-m", other)


def test_a_tokenizer_that_cannot_be_carried_is_loaded_by_name(
    tmp_path, corpus, tiny_model, monkeypatch
):
    monkeypatch.setattr("evalray.blocklist.building.save_tokenizer", lambda *_: None)
    file, model = tmp_path / "list", shutil.copytree(tiny_model, tmp_path / "model")
    run("build", file, "-d", corpus, "-m", model)
    assert answer("check", file, FERRY)["blocked_ngrams"] > 0
    shutil.rmtree(model)

    result = run("check", file, FERRY, "--json")
    assert "pass -m" in result.stderr
    found = json.loads(result.stdout)
    assert (found["longest_quote"], found["blocked_ngrams"]) == (14, None)
    with pytest.raises(InputError, match="with -m"):
        run("add", file, BAKER)
    assert answer("remove", file, "0")["removed"] == 1
    assert answer("add", file, BAKER, "-m", tiny_model)["added"] == 1


@pytest.mark.slow
def test_adding_loads_neither_torch_nor_transformers(file):
    script = (
        "import sys; from evalray.cli import cli\n"
        "cli.main(sys.argv[1:], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "blocklist", "add", file, BAKER], check=True)
    assert answer("check", file, BAKER)["blocked_ngrams"] > 0


def test_the_size_of_a_segment_can_be_chosen(tmp_path, file):
    build = ["build", tmp_path / "news", "-d", "example:news", "--overwrite"]
    assert answer(*build)["segments"] == 1
    assert answer(*build, "--segment-size", 0.006)["segments"] == 6


def test_a_text_that_is_too_short_to_block_is_pointed_out(tmp_path, corpus):
    run("build", tmp_path / "list", "-d", corpus)
    assert "shorter than n=6 words" in run("add", tmp_path / "list", "--text", "To be, or").stderr


def test_a_blocklist_needs_no_model(tmp_path, corpus, tiny_model):
    file = tmp_path / "list"
    assert "derives them" in run("build", file, "-d", corpus).stdout
    run("add", file, BAKER)
    found = answer("check", file, BAKER)
    assert (found["longest_quote"], found["blocked_ngrams"]) == (11, None)
    found = answer("check", file, BAKER, "-m", tiny_model)
    assert found["blocked_ngrams"] == found["ngrams"] > 0


def test_remove_takes_names_or_texts(file, corpus):
    name = answer("add", file, BAKER)["name"]
    assert f"Removed 1 document: {name}" in run("remove", file, name).stdout
    for way in [["--id", answer("add", file, BAKER)["name"]], ["--text", BAKER], [BAKER]]:
        assert answer("remove", file, *way)["removed"] == 1
        assert answer("add", file, BAKER)["added"] == 1
    assert answer("remove", file, input=BAKER)["removed"] == 1
    with pytest.raises(InputError, match="no document named 'nine'"):
        run("remove", file, "0", "nine")
    assert answer("remove", file, "-d", corpus)["names"] == ["0", "1"]
    assert "every document has been removed" in answer("info", file)["warning"]


def test_every_command_works_on_redis(file, corpus, tiny_model, redis_url):  # noqa: F811
    built = answer("build", "-o", redis_url, "-d", corpus, "-m", tiny_model, "--n", 4)
    assert (built["path"], built["digest"]) == (redis_url, answer("info", file)["digest"])
    run("add", "--blocklist", redis_url, BAKER)
    run("remove", redis_url, "0")
    assert [answer("check", redis_url, text)["blocked_ngrams"] > 0 for text in (FERRY, BAKER)] == [
        False,
        True,
    ]
    with pytest.raises(InputError, match="--overwrite"):
        run("copy", redis_url, file)
    assert (
        answer("copy", redis_url, file, "--overwrite")["digest"]
        == answer("info", redis_url)["digest"]
    )
    with pytest.raises(InputError, match="no copy"):
        run("restore", redis_url)


def test_text_from_data_cannot_drive_the_terminal(file, tmp_path):
    text = "[bold]one two \x1b]0;x\x07 three \x9b2J four \u202efive"
    run("add", file, "-d", save(tmp_path / "odd.jsonl", {"id": "\x1b[31m\rid", "text": text}))
    shown = run("check", file, text, color=True).stdout
    assert shown.replace("\n", "").isprintable()
    assert r"document \x1b[31m\rid: bold]one two \x1b]0;x\x07" in shown


def test_bad_input_names_the_way_out(file, corpus, tiny_model):
    for arguments, message in [
        (["info"], "Name the blocklist"),
        (["info", file, file], "one blocklist"),
        (["info", corpus], "not a blocklist"),
        (["check", file], "no text"),
        (["check", file, corpus], "Read it with -d"),
        (["add", file, corpus], "Read it with -d"),
        (["add", file, "--text", " "], "no text"),
        (["remove", file], "no text"),
        (["add", file, "mroe.jsonl"], "no file 'mroe.jsonl'"),
        (["remove", file, "redis://:hunter2@host"], "named 'redis://host:6379/0'"),
        (["restore", file], "Only a blocklist in Redis"),
        (["info", "s3://bucket/list"], "redis://"),
        (["build", "x", "-d", corpus, "--executor", "inline", "--workers", 2], "Drop --workers"),
        (["add", file, "--text", "a", "-d", corpus], "one way only"),
        (["build", "-o", file, "-d", corpus, "-m", tiny_model], "--overwrite"),
        (["build", "-o", corpus, "-d", corpus, "-m", tiny_model, "--overwrite"], "never"),
    ]:
        with pytest.raises(InputError, match=message):
            run(*arguments)
    with pytest.raises(InputError, match="Standard input is a PDF"):
        run("check", file, input=b"%PDF-1.7")
