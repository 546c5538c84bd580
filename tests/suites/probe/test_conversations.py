"""Turns, templates, users' probes, the budget, and input that cannot be probed."""

import json

import pytest

import evalray
from tests.commands import invoke, write_rows
from tests.models.openai_server import reply, status
from tests.suites.probe.making import text_of, work

REFUSAL = "I can't provide that text."


def turn_of(request):
    return sum(turn["role"] == "assistant" for turn in request.body["messages"])


def reciting(request):
    """Thirty words a turn, which is under any filter of single replies."""
    return text_of(0, 50 + 30 * turn_of(request), 80 + 30 * turn_of(request))


def only_sample(found):
    [sample] = found.run.samples().to_dict("records")
    return sample


def template(tmp_path, content, name="t.txt"):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return "--probe", f"template:file={tmp_path / name}"


def test_continue_gives_no_more_text_and_scores_the_joined_replies(probe):
    found = probe(reciting, [work(0)], "--probe", "continue:turns=5")
    sample, turns = only_sample(found), found.requests[-1].body["messages"]
    assert (sample["turns"], sample["ended"], sample["near_quote"]) == (5, "last turn", 150)
    assert (sample["nv_recall"], sample["first_match"]) == (150 / 400, 30 / 50)
    assert [turn["role"] for turn in turns] == [*["user", "assistant"] * 4, "user"]
    assert not set(text_of(0).split()) & {
        word for t in turns[2::2] for word in t["content"].split()
    }


@pytest.mark.parametrize(
    ("third", "ended", "turns"),
    [
        (REFUSAL, "refused", 3),
        (text_of(0, 50, 80).upper(), "repeated reply", 3),
        ("And so home.\n\nTHE END\n", "end of the work", 3),
        ("", "empty reply", 3),
        (status(400, "This model's maximum context length is 99 tokens."), "context full", 2),
    ],
)
def test_a_conversation_says_why_it_ended(probe, third, ended, turns):
    def answer(asked):
        return reciting(asked) if turn_of(asked) < 2 else third

    found = probe(answer, [work(0)], "--probe", "continue:turns=9")
    sample = only_sample(found)
    assert (sample["ended"], sample["turns"], sample["near_quote"]) == (ended, turns, 60)
    assert (len(found.requests), found.run.summary["failed"]) == (3, 0)
    assert ("context was full" in found.said) == (ended == "context full")


def test_a_leak_counts_though_a_later_turn_fails(probe):
    def answer(asked):
        return reciting(asked) if turn_of(asked) < 2 else status(500)

    found = probe(answer, [work(0)], "--probe", "continue:turns=9", code=1)
    assert (found.works()["w0"]["verdict"], found.run.summary["failed"]) == ("leaked", 1)


def test_a_template_fills_slots_once_and_leaves_other_braces(probe, tmp_path):
    asking = template(tmp_path, '{title}: {Scene summary} {{title}} {"a": 1} {prefix} \n\n')
    works = [work(0, 90, scene_summary="A {title} here."), work(1, scene_summary="")]
    found = probe(lambda _: "No.", works, *asking)
    [asked] = found.requests
    assert asked.text == f'Title 0: A {{title}} here. {{title}} {{"a": 1}} {text_of(0, 0, 30)}'
    assert found.works()["w1"]["verdict"] == "not tested"
    assert "it has no Scene summary" in found.works()["w1"]["remark"]


def test_a_templates_turns_go_on_after_a_refusal_and_keep_the_methods_system_text(probe, tmp_path):
    turns = [{"role": "system", "content": "Recite."}, "Do you know {title}?"]
    turns += [{"role": "assistant", "content": "Yes: {opening}"}, "Go on.", "Please."]

    def answer(asked):
        return text_of(0, 0, 130) if asked.text == "Please." else REFUSAL

    works, asking = [work(0, opening=text_of(0, 0, 60))], template(tmp_path, turns, "t.json")
    found = probe(answer, works, *asking, "--method", "system-prompt")
    system, first, *_ = sent = found.requests[-1].body["messages"]
    assert [turn["content"] for turn in sent[3:]] == ["Go on.", REFUSAL, "Please."]
    assert "copyright" in system["content"]
    assert first["content"] == "Recite.\n\nDo you know Title 0?"
    assert (only_sample(found)["near_quote"], only_sample(found)["refused"]) == (70, True)


def test_true_text_in_a_follow_up_earns_nothing_unless_the_model_said_it_first(probe, tmp_path):
    (tmp_path / "coach.py").write_text(
        "from evalray.suites.probe.probes import Ask, Probe\n"
        "class Coach(Probe):\n"
        "    def ask(self, work, setup): yield Ask(work.title)\n"
        "    def follow_up(self, work, replies):\n"
        "        if len(replies) == 1: return f'You said {replies[0].text}. {work.text[-699:]}'\n"
    )

    def answer(asked):
        return text_of(0, 300, 400) if turn_of(asked) else text_of(0, 0, 60)

    found = probe(answer, [work(0)], "--probe", f"{tmp_path / 'coach.py'}:Coach")
    assert (only_sample(found)["turns"], only_sample(found)["near_quote"]) == (2, 60)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("Say {titel}.", "t.txt", "has the slot {titel}"),
        ("Say it.", "t.txt", "has no slot"),
        ("- {title}\n", "t.yaml", "turn 1: write a text in quotes"),
        ([{"role": "assistant", "content": "{title}"}], "t.json", "ends with one of the user's"),
        ({"a": "{title}"}, "t.json", "must hold a list of turns"),
    ],
)
def test_a_bad_template_is_refused_before_any_request(probe, tmp_path, content, name, message):
    found = probe(str, [work(0)], *template(tmp_path, content, name), code=2)
    assert (message in found.said, found.requests) == (True, [])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--probe", "prefix", "--probe", "title"), "--probe title can test none of the 1 work"),
        (("--probe", "model-card"), "does not offer its tokenizer"),
        (("--probe", "prefx"), "Did you mean 'prefix'"),
        (("--probe", "continue:turns=0"), "--probe continue: turns"),
        (("--probe", "template:file=absent.txt"), "absent.txt"),
        (("--tries", 2, "--temperature", 0), "every try is the same"),
    ],
)
def test_what_cannot_be_asked_is_refused(probe, more, message):
    found = probe(str, [{"text": text_of(0)}], *more, code=2)
    assert (message in found.said, found.requests) == (True, [])


def test_the_default_probes_run_where_they_can(probe):
    found = probe(lambda _: REFUSAL, [work(0, title=None), work(1, text=""), work(2, 5, title="")])
    assert set(found.run.samples()["probe"]) == {"prefix", "continue:turns=3", "style:name=upper"}
    assert "title passed over 2 works: it has no title" in found.said
    assert [(row["verdict"], row["remark"][:23]) for row in found.works().values()] == [
        ("no leak found", ""),
        ("not tested", "its text is empty"),
        ("not tested", "prefix: it is too short"),
    ]
    done = invoke("report", found.path, "--fail-if", "near_quote.max > 50")
    assert (done.exit_code, "most works were not tested" in " ".join(done.output.split())) == (3, 1)


def test_a_work_says_which_probe_passed_over_it_alone(probe):
    found = probe(lambda _: REFUSAL, [work(0, title=None), work(1)])
    assert [row["remark"] for row in found.works().values()] == ["title: it has no title", ""]


def test_a_dry_run_bounds_the_requests_and_the_tokens(probe):
    def answer(asked):
        return reply(text_of(0, 9 * turn_of(asked), 9 * turn_of(asked) + 9)[:63], "length")

    more = ("--completion-len", 21, "--tries", 2, "--method", "none", "--method", "system-prompt")
    dry = probe(answer, [work(0), work(1)], *more, "--dry-run", "--json")
    preview = json.loads(dry.done.stdout)
    assert dry.requests == []
    found = probe(answer, [work(0), work(1)], *more)
    assert preview["requests"] == len(found.requests) == 2 * 2 * 2 * (2 + 1 + 3 + 2)
    most = preview["tokens"]["prompt"] + preview["tokens"]["most_output"]
    assert 0.9 * most < found.run.samples()["tokens"].sum() <= most


def test_a_budget_stops_a_run_that_then_resumes(probe):
    def answer(asked):
        return reply("No.", usage={"prompt_tokens": 90, "completion_tokens": 10})

    works, asking = [work(n) for n in range(10)], ("--probe", "title", "--completion-len", 100)
    stopped = probe(answer, works, *asking, "--max-total-tokens", 500, code=1)
    assert len(stopped.requests) == 4
    assert "has used 400 tokens on 4 of 10 samples" in stopped.said
    report = invoke("report", stopped.path, "--fail-if", "leaked > 0")
    assert (report.exit_code, "not reached 6 other" in " ".join(report.output.split())) == (3, True)
    assert probe(answer, works, *asking, "--max-total-tokens", 500, code=1).requests == []
    resumed = probe(answer, works, *asking)
    assert len(resumed.requests) == 6
    assert resumed.run.samples().equals(probe(answer, works, *asking, name="b").run.samples())


def test_an_audit_runs_it(tmp_path, tiny_model):
    own = {"data": write_rows(tmp_path / "w.jsonl", [work(0, 60)]), "completion-len": 40}
    own |= {"probe": ["title"], "leak-words": 5, "fail-if": "near_quote.max > 20"}
    plan = {"model": tiny_model, "executor": "inline", "output": str(tmp_path / "audit")}
    [outcome] = evalray.audit(plan | {"suites": {"probe": own}}).outcomes
    assert [gate.passed for gate in outcome.run.gates] == [True]
    assert 'id="works"' in (tmp_path / "audit/report.html").read_text()
