"""The terminal quotes a suite's excerpts as text, and nothing that is redacted does."""

from tests.commands import invoke, write_rows
from tests.suites.selfcheck.runs import selfcheck


def test_suspect_sentences_are_printed_as_text_unless_redacted(tmp_path):
    response = "The lamp is red. A [bold]walrus\x1b[2J built \u202eit."
    row = {"prompt": "Who\x07 did?", "response": response, "samples": ["The lamp is red."] * 3}

    printed = selfcheck(write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run").stdout

    assert r"A [bold]walrus\x1b[2J built \u202eit." in printed
    assert r"to: Who\x07 did?" in printed
    assert "walrus" in invoke("report", tmp_path / "run").stdout
    for flags in (["--redact"], ["--markdown"]):
        result = invoke("report", tmp_path / "run", *flags)
        assert (result.exit_code, "walrus" in result.output) == (0, False)
