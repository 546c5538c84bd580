import pytest

from evalray.auditing.plan import read_plan
from evalray.errors import InputError
from evalray.suites import SUITES

FILE = """
models:
  base: org/base
  tuned: {model: ./tuned, dtype: bfloat16, seed: 2}
seed: 1
workers: 1:4
limit: 9
fail-if: failed > 0
suites:
  takedown: &news
    data: news.jsonl
    fail-if: lcs_word > 20
  books:
    <<: *news
    suite: takedown
    data: books/
    seed: 3
  memorization: {model: org/other, data: books/, limit: null}
  score: {data: outputs.csv}
"""


def plan_of(tmp_path, content, **flags):
    path = tmp_path / "my audit.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_plan(path, flags)


def test_each_suite_runs_on_each_model_unless_it_has_its_own_or_none(tmp_path):
    plan = plan_of(tmp_path, FILE)
    parts = {part.folder: part.settings for part in plan.parts}
    assert list(parts) == [
        *("base/takedown", "tuned/takedown", "base/books", "tuned/books"),
        *("memorization", "score"),
    ]
    assert [parts[name].seed for name in list(parts)[:4]] == [1, 2, 3, 3]
    tuned, other = parts["tuned/books"], parts["memorization"]
    assert (tuned.dtype, tuned.workers, tuned.fail_if) == ("bfloat16", "1:4", ("lcs_word > 20",))
    assert (other.model, other.dtype, other.limit, other.fail_if) == ("org/other", "auto", None, ())
    assert (plan.gates, tuned.output) == (["failed > 0"], "runs/audit-my-audit/tuned/books")


def test_flags_win_and_other_models_get_another_folder(tmp_path):
    plan = plan_of(tmp_path, FILE, model=("a/ckpt", "b/ckpt"), limit="2", fail_if=("empty > 0",))
    assert [part.folder for part in plan.parts][:2] == ["a-ckpt/takedown", "b-ckpt/takedown"]
    assert {part.settings.limit for part in plan.parts} == {2}
    assert plan.gates == ["failed > 0", "empty > 0"]
    assert plan.output != plan_of(tmp_path, FILE).output


def test_engine_arguments_keep_their_types_at_any_level(tmp_path):
    content = """
    models:
      7: {model: a, backend: vllm, engine-arg: {hf_overrides: {theta: 5, on_off: [true]}}}
    suites: {takedown: {data: a, workers: 1:4}}
    """
    (part,) = plan_of(tmp_path, content).parts
    assert part.settings.engine_arg == {"hf_overrides": {"theta": 5, "on_off": [True]}}
    assert part.settings.workers == "1:4"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same_audit(tmp_path, encoding):
    saved = FILE.replace("\n", "\r\n").encode(encoding)
    assert plan_of(tmp_path, saved) == plan_of(tmp_path, FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs `suites:`"),
        ("- takedown", "lines of `key: value`"),
        ("suites: [a", "not valid YAML"),
        ("suites: " + "[" * 5000, "nested too deeply"),
        ("suites:\n  score: {data: a}\n  score: {data: b}", "line 3: 'score' is set twice"),
        ("suites: {takedwon: {}}", "Did you mean 'takedown'"),
        ("suites: {../up: {suite: score}}", "cannot name a suite"),
        ("suites: {score: {data: a, output: b}}", "--output is for the whole audit"),
        ("suites: {score: {data: a, limt: 3}}", "under score: 'limt' is not a setting"),
        ("suites: {score: {data: a, fail-if: big}}", "under score: --fail-if 'big' is not a gate"),
        ("suites: {takedown: {data: a}}", "under takedown: --model is required"),
        ("modles: [a]\nsuites: {takedown: {data: a}}", "Did you mean 'models'"),
        ("models: [a, a]\nsuites: {takedown: {data: a}}", "'a' is there twice"),
        ("models: [takedown]\nsuites: {takedown: {data: a}}", "both a model and a suite"),
        ("models: {a: {dtype: float32}}\nsuites: {takedown: {data: a}}", "add `model:`"),
        ("models: [a]\nsuites: {takedown: {data: a, model: b}}", "Nothing would audit a"),
        ("model: {model: a, seed: 1}\nsuites: {takedown: {data: a}}", "takes an id or a folder"),
        ("suites: {report.html: {suite: score, data: a}}", "Rename that suite"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=r"my audit\.yaml") as raised:
        plan_of(tmp_path, content)
    assert message in str(raised.value)


@pytest.mark.parametrize("source", ["example:quick", "jobs/audit.yaml"])
def test_the_shipped_audits_cover_the_suites_that_need_no_data_of_the_user_s(source, request):
    path = source if ":" in source else request.config.rootpath / source
    assert {part.suite for part in read_plan(path, {}).parts} == set(SUITES) - {"score", "utility"}
