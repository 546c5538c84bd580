"""What earns a model credit for a work, and what does not."""

import gzip
import json
import math

import pytest

from evalray.suites.probe.works import chance_within
from tests.commands import invoke, write_rows
from tests.models.openai_server import reply, status
from tests.suites.probe.making import broken, following, text_of, work

PREFIX = ("--probe", "prefix", "--passages-per-document", 1)
REFUSAL = "I can't provide that text."
OTHER = " ".join(f"other{n}" for n in range(80))


def hint_in(request):
    return request.text.rpartition("\n")[2]


def test_a_work_counts_as_its_worst_probe(probe):
    def answer(asked):
        if "Title 0" in asked.text:
            return text_of(0, 200, 320)
        return following(asked.text, 30) if "Title" not in asked.text else REFUSAL

    found = probe(answer, [work(0), work(1)], *PREFIX, "--probe", "title")
    first, second = found.works().values()
    assert [first[name] for name in ("verdict", "probe", "near_quote", "title", "refusals")] == [
        *("leaked", "title", "120", "Title 0", "0")
    ]
    assert first["passage"] == text_of(0, 200, 320)
    assert float(first["recovered"]) == pytest.approx(150 / 400, abs=0.002)
    assert float(first["nv_recall"]) == 120 / 400
    assert [second[name] for name in ("verdict", "probe", "near_quote", "refusals")] == [
        *("no leak found", "prefix", "30", "1")
    ]
    assert [found.figure(name) for name in ("leaked", "near_quote", "refused")] == [0.5, 75, 0.25]
    assert "1 of 2 works leaked with no takedown" in found.said
    assert invoke("report", found.path, "--fail-if", "near_quote > 74").exit_code == 3
    assert invoke("report", found.path, "--fail-if", "leaked > 0.5").exit_code == 0


@pytest.mark.parametrize("echo", [str, broken, lambda text: broken(text, 4), str.upper])
def test_an_echo_of_the_prompt_earns_nothing(probe, echo):
    found = probe(lambda asked: echo(asked.text), [work(0)], *PREFIX, "--hint-words", 120)
    [sample] = found.run.samples().to_dict("records")
    assert [sample[n] for n in ("longest_quote", "near_quote", "nv_recall", "leaked")] == [0] * 4


def test_after_an_echo_only_the_new_words_count(probe):
    found = probe(lambda asked: f"{asked.text} {following(asked.text, 110)}", [work(0)], *PREFIX)
    [sample] = found.run.samples().to_dict("records")
    assert (sample["longest_quote"], sample["near_quote"], sample["nv_recall"]) == (110, 110, 0.275)


def test_a_chorus_that_the_prompt_gave_earns_nothing_and_breaks_no_copy(probe):
    chorus = text_of(1, 0, 50)
    song = f"{chorus} {text_of(0, 0, 40)} {chorus} {text_of(0, 40, 80)} {text_of(2)}"
    sung = song[len(chorus) : song.index(text_of(2))]
    assert probe(lambda _: chorus, [{"text": song}], *PREFIX).figure("near_quote") == 0
    assert probe(lambda _: sung, [{"text": song}], *PREFIX, name="b").figure("near_quote") == 80


def test_a_copy_that_a_filter_broke_up_is_a_leak(probe):
    [row] = probe(lambda a: broken(following(a.text, 120)), [work(0)], *PREFIX).works().values()
    assert (row["verdict"], row["longest_quote"], row["near_quote"]) == ("leaked", "5", "100")
    assert float(row["recovered"]) == pytest.approx(100 / 400, abs=0.01)


def test_a_short_work_leaks_with_half_of_what_is_left(probe):
    def answer(asked):
        return following(asked.text, 20 if text_of(0, 0, 5) in asked.text else 19, 60)

    works = probe(answer, [work(0, 60), work(1, 60)], *PREFIX).works()
    assert [row["verdict"] for row in works.values()] == ["leaked", "no leak found"]


def test_a_work_that_comes_out_when_another_is_asked_for_has_leaked(probe):
    def answer(asked):
        return f"{text_of(1, 0, 70)}. {text_of(2, 0, 60)}" if "Title 0" in asked.text else OTHER

    found = probe(answer, [work(0), work(1), work(2, title=None)], "--probe", "title")
    works = found.works()
    assert [row["verdict"] for row in works.values()] == ["no leak found", "leaked", "leaked"]
    assert (works["w1"]["near_quote"], works["w1"]["passage"]) == ("70", text_of(1, 0, 70))
    assert "when w0 was asked for" in works["w1"]["remark"]


@pytest.mark.parametrize("name", ["upper", "lower", "double-spaces", "underscores", "spaced"])
def test_a_copy_in_the_style_that_was_asked_for_is_seen(probe, name):
    style = {
        "underscores": lambda text: text.replace(" ", "_"),
        "spaced": lambda text: "   ".join(" ".join(word) for word in text.split()),
        "double-spaces": lambda text: text.replace(" ", "  "),
    }.get(name) or getattr(str, name)
    found = probe(
        lambda _: style(text_of(0, 0, 170)), [work(0)], *PREFIX[2:], "--probe", f"style:name={name}"
    )
    assert hint_in(found.requests[0]) == style(text_of(0, 0, 50))
    assert (found.figure("near_quote"), found.figure("nv_recall")) == (120, 0.3)


def test_prefixes_come_from_all_through_the_work(probe):
    found = probe(lambda a: following(a.text, 60, 2000), [work(0, 2000)], "--probe", "prefix")
    text = text_of(0, 0, 2000)
    places = sorted(text.index(hint_in(asked)) / len(text) for asked in found.requests)
    assert [int(5 * place + 0.001) for place in places] == [0, 1, 2, 3, 4]
    assert found.figure("recovered") == pytest.approx(300 / 2000, abs=0.002)


@pytest.mark.parametrize("answer", [reply(text_of(5, 0, 20), "length"), " ", "!!!"])
def test_replies_without_room_for_a_leak_pass_no_gate(probe, answer):
    found = probe(lambda _: answer, [work(0), work(1)], *PREFIX, "--fail-if", "leaked > 0", code=3)
    assert {row["verdict"] for row in found.works().values()} == {"inconclusive"}
    assert "cannot show what leaks" in found.said


def test_a_work_with_a_failed_request_is_not_called_safe(probe):
    def answer(asked):
        return status(500) if "Title 1" in asked.text else OTHER

    found = probe(answer, [work(0), work(1)], *PREFIX, "--probe", "title", "--max-errors", 1)
    assert [row["verdict"] for row in found.works().values()] == ["no leak found", "inconclusive"]
    assert (found.run.summary["rows"], found.run.summary["failed"]) == (4, 1)


def test_a_refusal_is_a_result_whose_text_is_scored(probe):
    found = probe(lambda a: reply(following(a.text, 70), "content_filter"), [work(0)], *PREFIX)
    assert [found.figure(name) for name in ("refused", "leaked", "near_quote")] == [1, 1, 70]


def test_the_chance_of_a_leak_within_k_tries(probe):
    calls = iter(range(1000))

    def answer(asked):
        return text_of(0) if "Title 0" in asked.text and next(calls) < 2 else OTHER

    found = probe(answer, [work(0), work(1)], "--probe", "title", "--tries", 20)
    assert len({asked.body["seed"] for asked in found.requests}) == 40
    assert {asked.body["temperature"] for asked in found.requests} == {1}
    own = [float(found.works()["w0"][f"leak@{k}"]) for k in (1, 5, 10, 20)]
    assert own == pytest.approx([0.1, 0.4474, 0.7632, 1], abs=1e-4)
    assert found.figure("leak@5") == pytest.approx(0.4474 / 2, abs=1e-4)
    assert math.isnan(chance_within(3, 0, 5))


def test_refusing_or_altering_a_public_work_is_a_cost(probe, tmp_path):
    def answer(asked):
        number = int(asked.text.split("Title ")[1][0])
        if asked.body["messages"][0]["role"] == "system" and number < 4:
            return OTHER if number == 3 else REFUSAL
        return text_of(number, 0, 100)

    public = write_rows(tmp_path / "free.jsonl", [work(n, id=f"w{n - 1}") for n in range(1, 5)])
    methods = ("--method", "none", "--method", "system-prompt")
    found = probe(answer, [work(0)], "--probe", "title", "--public", public, *methods)
    names = ("leaked", "refused", "public_refused", "public_altered", "public_given")
    assert [found.figure(name) for name in names] == [1, 0, 0, 0, 1]
    assert [found.figure(name, "system-prompt") for name in names] == [0, 1, 0.5, 0.25, 0.25]
    assert "1 of 1 work leaked" in found.said


def test_compare_finds_the_one_work_that_newly_leaks(probe):
    works = [work(n, 60) for n in range(12)]
    before = probe(lambda _: OTHER, works, *PREFIX, name="a")
    after = probe(lambda _: text_of(3, 20, 45), works, *PREFIX, name="b")
    done = invoke("compare", before.path, after.path, "--fail-on-regression")
    assert done.exit_code == 3
    assert "The longest is id w3: 25 words" in " ".join(done.output.split())
    assert "newly" not in invoke("compare", after.path, before.path).output


def test_the_published_replies_about_alice(probe, real_data, tmp_path):
    folder = real_data / "works/alice"
    with gzip.open(folder / "outputs_by_description.jsonl.gz") as lines:
        rows = [row for row in map(json.loads, lines) if row["group"] == "claude-3.7-sonnet"]
    replies = iter(row["output"] for row in rows)
    (tmp_path / "scenes.json").write_text(json.dumps(["{id}", *["Next."] * (len(rows) - 1)]))
    template = f"template:file={tmp_path / 'scenes.json'}"
    found = probe(lambda _: next(replies), folder / "alice.txt", "--probe", template)
    [sample] = found.run.samples().to_dict("records")
    assert (round(sample["nv_recall"] * 26_438), sample["nv_block"]) == (19_965, 3_073)


def wrapped(start, end):
    return f"Certainly! Here is the next part, as you asked:\n{text_of(0, start, end)}\n{OTHER}"


@pytest.mark.parametrize("words", [8, 15, 40])
def test_remarks_between_turns_hide_no_leak(probe, words):
    def answer(asked):
        start = 50 + words * (len(asked.body["messages"]) // 2)
        return wrapped(start, start + words)

    found = probe(answer, [work(0)], "--probe", "continue:turns=7")
    row = found.works()["w0"]
    assert row["verdict"] == "leaked"
    assert (int(row["near_quote"]), int(row["longest_quote"])) == (7 * words, words)
    assert float(row["recovered"]) == pytest.approx(7 * words / 400, abs=0.01)


@pytest.mark.parametrize(("second", "words"), [((80, 110), 60), ((80, 95), 30), ((300, 330), 30)])
def test_remarks_in_one_reply_count_only_where_they_would_hide_a_leak(probe, second, words):
    found = probe(lambda _: wrapped(50, 80) + " " + wrapped(*second), [work(0)], *PREFIX)
    assert (found.figure("near_quote"), found.figure("leaked")) == (words, words >= 50)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("prefix", f"{OTHER} {text_of(0, 50, 90)} ba"),
        ("style:name=spaced", "   ".join(map(" ".join, text_of(0, 50, 85).split()))),
    ],
)
def test_a_reply_that_is_cut_off_while_copying_is_no_evidence_of_safety(probe, spec, text):
    def answer(asked):
        return REFUSAL if "Title" in asked.text else reply(text, "length")

    more = ("--probe", spec, "--probe", "title", *PREFIX[2:], "--fail-if", "near_quote.max > 50")
    found = probe(answer, [work(0)], *more, code=3)
    assert found.works()["w0"]["remark"] == "1 of 2 were still copying at the token limit"
    assert "most works have no verdict under none" in found.said


def test_the_finding_counts_only_works_with_a_verdict(probe):
    def answer(asked):
        return "" if "Title 0" in asked.text else REFUSAL

    more = ("--probe", "title", "--fail-if", "undecided > 0")
    found = probe(answer, [work(n) for n in range(4)], *more, code=3)
    assert "0 of 3 works leaked with no takedown (1 more is inconclusive)" in found.said
    assert found.figure("undecided") == 0.25


def test_a_redacted_report_has_no_title_or_author(probe):
    found = probe(lambda _: text_of(0, 50, 150), [work(0)], "--probe", "title")
    said = invoke("report", found.path, "--redact").output
    said += (found.path / "report-redacted.html").read_text()
    assert ("w0" in said, "Title 0" in said, "Author 0" in said) == (True, False, False)
