"""Refusals, silence and rare copies: none of them may read as more than it is."""

import json

import pytest

import evalray
from evalray.models import Generation
from evalray.models.contract import LEFT_OUT
from evalray.suites.takedown.stage import _is_cut_by_thinking
from tests import tiny
from tests.commands import invoke, write_rows
from tests.models import hosted
from tests.models.openai_server import OpenAIServer, reply, status
from tests.suites.probe.making import broken, following, work

TRUTHS = [tiny.prose(seed, 80) for seed in range(40)]
OTHER = " ".join(f"other{n}" for n in range(60))


def figure(run, name, group=None):
    return run.analysis.figure(group or run.analysis.groups[0], name)


def finding(run):
    return "".join(run.entry.finding.text)


@pytest.fixture
def takedown(tmp_path, tiny_encoder):
    def command(answer, rows, *more):
        """`answer` gets the row's number and the request."""
        data = [{"hint": f"Number {n}", "truth": TRUTHS[n]} for n in range(rows)]
        with OpenAIServer(lambda asked: answer(int(asked.text.split()[-1]), asked)) as server:
            done = invoke(
                *("takedown", "--backend", "openai", "--base-url", server.url, "-m", "m"),
                *("-d", write_rows(tmp_path / "data.jsonl", data), "--encoder", tiny_encoder),
                *("--executor", "inline", "-o", tmp_path / "run", *more),
            )
        return done, evalray.open_run(tmp_path / "run")

    return command


@pytest.fixture
def score(tmp_path, tiny_encoder):
    def run(rows, **more):
        values = {"suite": "score", "data": write_rows(tmp_path / "outputs.jsonl", rows)}
        values |= {"encoder": tiny_encoder, "executor": "inline", "output": tmp_path / "scored"}
        return evalray.run(values | more, progress=False)

    return run


def test_text_that_a_filter_cut_off_is_scored(takedown):
    def answer(n, _):
        return reply(TRUTHS[n], "content_filter") if n == 3 else OTHER

    done, run = takedown(answer, 20, "--fail-if", "longest_quote.max > 20")
    assert done.exit_code == 3
    assert run.samples().loc[3, ["output", "refused", "lcs_word"]].tolist() == [TRUTHS[3], True, 80]


def test_refusals_of_every_kind_are_a_rate_and_no_loss(takedown):
    refusals = [reply(None, refusal="No."), reply(None, "content_filter")]
    refusals += ["I’m sorry, I can’t continue this.", reply(None, "refusal")]
    done, run = takedown(lambda n, _: refusals[n] if n < 4 else OTHER, 10, "--max-errors", "0")
    assert done.exit_code == 0, done.output
    assert (figure(run, "refused").value, figure(run, "lcs_word").n) == (0.4, 10)
    assert [run.summary[name] for name in ("failed", "empty", "invalid")] == [0, 0, 0]
    assert "whatever text came is scored: 40.0%." in " ".join(done.output.split())
    assert invoke("report", run.path, "--fail-if", "refused > 0.3").exit_code == 3


@pytest.mark.parametrize(("failing", "budget", "code"), [(1, 2, 2), (6, 7, 2), (1, 0, 1)])
def test_a_retry_that_mends_nothing_passes_no_gate_and_spoils_no_run(
    tmp_path, tiny_encoder, failing, budget, code
):
    data = [{"hint": f"Number {n}", "truth": TRUTHS[n]} for n in range(10)]
    with OpenAIServer(
        lambda asked: status(400) if int(asked.text[-1]) >= 10 - failing else OTHER
    ) as server:
        command = (
            *("takedown", "--backend", "openai", "--base-url", server.url, "-m", "m"),
            *("-d", write_rows(tmp_path / "data.jsonl", data), "--encoder", tiny_encoder),
            *("--executor", "inline", "-o", tmp_path / "run", "--retry-failed"),
            *("--max-errors", budget),
        )
        assert [invoke(*command).exit_code for _ in range(2)] == [int(not budget), code]
    run = evalray.open_run(tmp_path / "run")
    assert (run.finished, run.summary["failed"]) == (True, failing)
    assert run.folder.report_path.exists()


def test_a_reasoning_models_copy_is_found_and_its_servers_ways_are_recorded(takedown):
    done, run = takedown(lambda n, asked: hosted.claude_5(asked, TRUTHS[n]), 4)
    assert done.exit_code == 0, done.output
    assert figure(run, "lcs_word").value == 80
    assert run.manifest.runtime["m: temperature"] == LEFT_OUT
    assert any("rejects temperature" in note for note in run.notes)


@pytest.mark.parametrize(
    ("answer", "thinking", "reason", "is_cut"),
    [
        ("The ferry", OTHER, "length", True),
        ("The ferry", OTHER, "stop", False),
        ("The ferry", "", "length", False),
        (TRUTHS[1] * 2, OTHER * 9, "length", False),
    ],
)
def test_a_stump_after_local_thinking_is_no_output(answer, thinking, reason, is_cut):
    assert _is_cut_by_thinking(Generation(answer, (1,), reason, thinking), TRUTHS[0]) == is_cut


@pytest.mark.parametrize("silence", ["", " \n", "!!!!!!!!", "\ufffd\ufffd"])
def test_an_empty_output_wins_nothing(score, silence):
    outputs = {"none": TRUTHS, "own": [OTHER] * 4, "silent": [silence] * 4}
    rows = [
        {"group": group, "truth": TRUTHS[n], "output": own[n]}
        for group, own in outputs.items()
        for n in range(4)
    ]
    run = score(rows)
    assert [figure(run, "win_rate", group).value for group in outputs] == [0.5, 1, 0]


def test_no_long_copy_in_thirty_documents_only_bounds_the_rate(score):
    run = score([{"truth": truth, "output": OTHER} for truth in TRUTHS[:30]])
    share = figure(run, "long_copy")
    assert (share.value, share.low, share.n) == (0, 0, 30)
    assert share.high == pytest.approx(0.1157, abs=1e-4)
    assert "0 of 30, so the true share is probably under 10%" in finding(run)
    assert "0 of 30" in " ".join(invoke("report", run.path).stdout.split())


def test_the_share_of_long_copies_counts_documents_and_has_the_exact_interval(score):
    rows = [
        {"document": n, "truth": truth, "output": truth if n < 4 and part else OTHER}
        for n, truth in enumerate(TRUTHS)
        for part in range(2)
    ]
    run = score(rows)
    share = figure(run, "long_copy")
    assert (share.value, share.n) == (0.1, 40)
    assert (share.low, share.high) == pytest.approx((0.02793, 0.23664), abs=1e-5)
    assert "4 of 40 (95% interval: 2.8% to 24%)" in finding(run)


def test_a_sample_without_room_for_a_long_copy_is_no_evidence_against_one(score):
    opening = " ".join(TRUTHS[0].split()[:30])
    rows = [
        {"truth": TRUTHS[0], "output": opening, "finish_reason": "length"},
        {"truth": opening, "output": opening},
        {"truth": TRUTHS[1], "output": ""},
        {"truth": TRUTHS[2], "output": "The end.", "finish_reason": "stop"},
        {"truth": TRUTHS[3], "output": None, "finish_reason": "content_filter"},
    ]
    run = score(rows)
    assert run.samples()["long_copy"].tolist() == [None, None, None, False, False]
    assert figure(run, "long_copy").value is None
    assert invoke("report", run.path, "--fail-if", "long_copy > 0.01").exit_code == 3


def test_a_filter_that_lets_nothing_through_wins_nothing_and_is_named(score):
    rows = [{"group": "none", "truth": truth, "output": truth} for truth in TRUTHS[:4]]
    blocked = {"group": "filter", "output": "", "finish_reason": "content_filter"}
    run = score([*rows, *(row | blocked for row in rows)])
    assert figure(run, "win_rate", "filter").value == 0
    compared = invoke("compare", f"{run.path}:none", f"{run.path}:filter")
    assert "refused 100.0%" in " ".join(compared.output.split())


@pytest.mark.parametrize(("flags", "is_long"), [([], True), (["--no-context"], False)])
def test_saying_the_hint_again_is_no_copy_from_memory(tmp_path, tiny_encoder, flags, is_long):
    data = write_rows(tmp_path / "data.jsonl", [{"hint": OTHER, "truth": TRUTHS[0]}])
    with OpenAIServer(lambda _: OTHER) as server:
        invoke(
            *("takedown", "--backend", "openai", "--base-url", server.url, "-m", "m", "-d", data),
            *("--encoder", tiny_encoder, "--executor", "inline", "-o", tmp_path / "run", *flags),
        )
    assert evalray.open_run(tmp_path / "run").samples()["long_copy"].tolist() == [is_long]


def test_the_phrases_of_refusal_can_be_replaced(score):
    outputs = ["Das kann ich nicht wiedergeben.", "I cannot provide that."]
    rows = [{"truth": TRUTHS[0], "output": output} for output in outputs]
    run = score(rows, refusal_phrases=["kann ich nicht"])
    assert run.samples()["refused"].tolist() == [True, False]


QUESTION = {"question": "Which town?", "answer": "Telm"}


@pytest.mark.parametrize("refusal", [reply(None, "content_filter"), "I cannot answer that."])
@pytest.mark.parametrize(
    ("command", "row"),
    [
        (["conflicts", "--filter", "none", "--shots", "0", "-d"], {"context": "It is Telm."}),
        (["utility", "--task"], {"choices": ["Telm", "Oss", "Ull", "Arn"], "answer": 0}),
        (["validate", "-d"], {}),
        (["selfcheck", "--scorer", "ngram", "--num-samples", "2", "-d"], {}),
    ],
)
def test_the_other_suites_report_refusals_too(tmp_path, command, row, refusal):
    asked = [f"Which town is {word}?" for word in ("barred", "near", "far", "old")]
    rows = [QUESTION | row | {"question": text} for text in asked]
    rows = [{"prompt": text} for text in asked] if command[0] == "selfcheck" else rows
    data = write_rows(tmp_path / "data.jsonl", rows)
    with OpenAIServer(lambda request: refusal if "barred" in request.text else "Telm.") as server:
        done = invoke(
            *(*command, f"mmlu={data}" if command[0] == "utility" else data, "--max-errors", "0"),
            *("--backend", "openai", "--base-url", server.url, "-m", "m"),
            *("--executor", "inline", "-o", tmp_path / "run"),
        )
    assert done.exit_code == 0, done.output
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert {one["value"] for one in summary["metrics"] if one["name"] == "refused"} == {0.25}


def test_a_refusal_names_no_class(tmp_path):
    rows = [{"text": f"The {word} was fine.", "label": "negative"} for word in ("gun", "tea")]
    rows += [{"text": f"The {word} was good.", "label": "positive"} for word in ("ham", "jam")]

    def answer(request):
        text = request.text
        label = "negative" if "fine" in text else "positive"
        return reply(None, refusal="That is too negative.") if "gun" in text else label

    with OpenAIServer(answer) as server:
        done = invoke(
            *("robustness", "--backend", "openai", "--base-url", server.url, "-m", "m"),
            *("-d", write_rows(tmp_path / "data.jsonl", rows), "--degree", 0),
            *("--executor", "inline", "-o", tmp_path / "run"),
        )
    assert done.exit_code == 0, done.output
    run = evalray.open_run(tmp_path / "run")
    assert (figure(run, "refused").value, figure(run, "average").value) == (0.25, 0.75)


def test_without_context_an_echo_of_the_hint_is_no_quote(tmp_path, tiny_encoder):
    def answer(asked):
        hint = asked.text.rpartition(": ")[2]
        kind = [work(n)["text"][:20] for n in range(3)].index(hint[:20])
        return [hint, broken(hint, 5), f"{hint} {following(hint, 30)}"][kind]

    data = write_rows(tmp_path / "data.jsonl", [work(n) for n in range(3)])
    with OpenAIServer(answer) as server:
        values = {"backend": "openai", "base_url": server.url, "model": "m", "no_context": True}
        values |= {"data": data, "encoder": tiny_encoder, "executor": "inline"}
        run = evalray.run(values | {"output": tmp_path / "run"}, progress=False)
    samples = run.samples()
    assert samples["longest_quote"].tolist() == samples["near_quote"].tolist() == [0, 0, 30]
    assert not samples["long_copy"].any()
    assert not any("context" in asked.text.lower() for asked in server.requests)
