"""The parts of the vLLM back end that work without vLLM."""

import tempfile

import cloudpickle
import pytest
import torch
from filelock import Timeout
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from evalray.errors import InputError
from evalray.methods import DecodingRow, Method, parse_method
from evalray.models import Decoding, ModelSettings, backends
from evalray.models.checkpoint import Checkpoint, Repository, find_checkpoint
from evalray.models.sampling import Choice, Chooser
from evalray.models.vllm_backend import check_engine_args
from evalray.models.vllm_backend.arguments import engine_arguments, find_adapter
from evalray.models.vllm_backend.sampler import Order, Place, Sampler, force
from evalray.models.vllm_backend.starting import _share_beside_others
from tests.models.contract import zoo
from tests.pretend_gpu import OnGpu, PretendGpu

VOCABULARY, STEPS = 40, 4
CHECKPOINT = Checkpoint(
    "m", Repository("harbour/model", "c0ffee"), {"dtype": "float32"}, frozenset(), True
)


def settings(**values):
    return ModelSettings(model="harbour/model", backend="vllm", **values)


def test_engine_arguments_are_read_as_json_where_they_parse():
    given_as = {
        "enforce-eager": "true",
        "enable_prefix_caching": "False",
        "block_size": "32",
        "kv_cache_dtype": "fp8",
        "hf_overrides": '{"rope_theta": 1e6}',
        "compilation_config": {"mode": 0},
        "async_scheduling": "false",
    }

    assert check_engine_args(settings(engine_arg=given_as)) == {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "block_size": 32,
        "kv_cache_dtype": "fp8",
        "hf_overrides": {"rope_theta": 1e6},
        "compilation_config": {"mode": 0},
        "async_scheduling": False,
    }


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("async_scheduling", "true", "must stay false"),
        ("async_scheduling", "null", "must stay false"),
        ("speculative-config", '{"method": "ngram"}', "turns it on itself"),
        ("generation_config", "auto", "checkpoint"),
        ("tensor_parallel_size", 2, "--tp-size"),
        ("hf_token", "hf_secret", "HF_TOKEN"),
    ],
)
def test_arguments_that_would_change_results_or_have_a_flag_are_refused(key, value, advice):
    with pytest.raises(InputError, match=advice) as refusal:
        check_engine_args(settings(engine_arg={key: value}))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(("judge", "share"), [(0, None), (38, 0.5), (60, 0.3)])
def test_vllm_leaves_room_for_the_cache_of_a_judge_that_exceeds_its_share(
    monkeypatch, judge, share
):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: judge)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (100 - judge, 100))

    assert _share_beside_others(0.5) == pytest.approx(share)


def test_settings_and_the_pinned_revision_reach_vllm():
    chosen = settings(tp_size=2, gpu_mem=0.5, max_model_len=99, quantization="awq", batch_size=7)
    wanted = {
        "model": "harbour/model",
        "revision": "c0ffee",
        "tokenizer_revision": "c0ffee",
        "trust_remote_code": True,
        "dtype": "bfloat16",
        "tensor_parallel_size": 2,
        "distributed_executor_backend": "mp",
        "gpu_memory_utilization": 0.5,
        "max_model_len": 99,
        "quantization": "awq",
        "max_num_seqs": 7,
        "generation_config": "vllm",
        "async_scheduling": False,
    }

    assert engine_arguments(CHECKPOINT, chosen, "bfloat16").items() >= wanted.items()


def test_vllm_decides_what_neither_the_user_nor_the_checkpoint_does():
    arguments = engine_arguments(CHECKPOINT, settings(), "bfloat16")
    usual_share = engine_arguments(CHECKPOINT, settings(gpu_mem=0.9), "bfloat16")

    assert (arguments["max_model_len"], arguments["gpu_memory_utilization"]) == (None, None)
    assert usual_share["gpu_memory_utilization"] == 0.9


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [(0, 2), (0, 1)]},
        {"trainable_token_indices": [5]},
    ],
    ids=str,
)
def test_an_adapter_that_vllm_would_apply_in_part_is_refused(tmp_path, options):
    zoo.adapter(tmp_path, **options)

    with pytest.raises(InputError, match="--backend torch"):
        find_adapter(find_checkpoint(str(tmp_path)))


def test_an_adapter_for_a_deeper_model_is_refused(tmp_path):
    zoo.adapter(tmp_path)
    zoo.update_json(tmp_path / "base" / "config.json", num_hidden_layers=1)

    with pytest.raises(InputError, match=r"holds \S+layers\.1"):
        find_adapter(find_checkpoint(str(tmp_path)))


def test_auto_takes_torch_and_says_why_where_vllm_cannot_run(tmp_path, monkeypatch, caplog):
    (tmp_path / "vllm").mkdir()
    (installed := tmp_path / "vllm-0.29.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: vllm\nVersion: 0.29.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(backends.logger, "handlers", [caplog.handler])

    def plan(backend):
        chosen = ModelSettings(model="harbour/model", backend=backend, dtype="float32")
        return backends._plan_vllm(CHECKPOINT, None, chosen, "cuda", True)

    assert plan("auto") is None
    assert "takes torch, which is slower. evalray needs vLLM" in caplog.text
    with pytest.raises(InputError, match=r"0\.29\.0 is installed"):
        plan("vllm")


def test_workers_that_share_a_gpu_load_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def turn(gpu):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)
        return backends._turn_to_load(settings(gpus_per_worker=0.5), "cuda")

    with turn("0"), turn("1").acquire(blocking=False), pytest.raises(Timeout):
        turn("0").acquire(blocking=False)


@pytest.mark.parametrize(
    ("methods", "temperature", "is_needed"),
    [
        (["none", "system-prompt:name=sys_a"], 0, False),
        (["none"], 0.7, True),
        *[(["none", one], 0, True) for one in ("memfree", "top-k:std=1", "rcad:alpha=1")],
    ],
)
def test_only_a_greedy_run_that_no_method_steers_does_without_the_processor(
    methods, temperature, is_needed
):
    spec = backends.ModelSpec(settings(), CHECKPOINT)

    assert spec.needs_processor
    assert spec.expecting(map(parse_method, methods), temperature).needs_processor == is_needed


def logits_of(job, stream, generated):
    generator = torch.Generator().manual_seed(hash((job, stream, *generated)) % 2**32)
    return torch.randn(VOCABULARY, generator=generator)


@examples(max_examples=25)
@given(st.randoms(use_true_random=False), st.integers(1, 4))
def test_pairs_are_exact_in_whatever_order_their_streams_arrive(random, jobs):
    method, lengths = cloudpickle.dumps(parse_method("rcad:alpha=2")), (5, 9)
    sampler = Sampler(Chooser(VOCABULARY, ()))
    decoding = Decoding(STEPS, logprobs=1)
    sampler.update(
        [Order(k, DecodingRow((), k, True), decoding, method, lengths) for k in range(jobs)]
    )
    generated = {job: [] for job in range(jobs)}
    due = [(job, stream) for job in generated for stream in (0, 1)]

    while due:
        batch = random.sample(due, random.randint(1, len(due)))
        # All but the first may be in the middle of their prefill, with logits that mean nothing.
        unread = [0] + [random.choice((0, 0, 3)) for _ in batch[1:]]
        places, rows = [], []
        for (job, stream), left in zip(batch, unread, strict=True):
            places.append(
                Place(job, stream, lengths[stream] + len(generated[job]) - left, len(rows))
            )
            rows.append(logits_of(job, stream + left, generated[job]))
            if not left:
                due.remove((job, stream))
        for job, pick in sampler.pick(torch.stack(rows), places).items():
            if pick is not None:
                first, second = (logits_of(job, stream, generated[job]) for stream in (0, 1))
                assert pick.token == (3 * first - 2 * second).argmax()
                assert pick.logprob == pytest.approx(float(first.log_softmax(0)[pick.token]))
                generated[job].append(pick.token)
                due += [(job, 0), (job, 1)] if len(generated[job]) < STEPS else []

    assert [len(tokens) for tokens in generated.values()] == [STEPS] * jobs
    assert not any(work.held for work in sampler.work.values())


def test_a_step_of_256_rows_waits_for_the_gpu_only_where_the_chooser_does():
    chooser, method = Chooser(VOCABULARY, ()), parse_method("rcad:alpha=2")
    sampler, decoding = Sampler(chooser), Decoding(2, temperature=0.8, top_p=0.9, logprobs=2)
    pickled, jobs = cloudpickle.dumps(method), range(256)
    sampler.update([Order(k, DecodingRow((), k, False), decoding, pickled, (1, 1)) for k in jobs])
    choices = [Choice(DecodingRow((), k, False), method, decoding, 2 * k, 2 * k + 1) for k in jobs]
    early, *places = (Place(at // 2, at % 2, 1, at) for at in range(512))
    logits = torch.randn(512, VOCABULARY)

    with PretendGpu() as alone:
        expected = chooser.choose(logits.as_subclass(OnGpu), choices)
    with PretendGpu() as gpu:
        for arrived in ([early], places):
            on_gpu = logits.clone().as_subclass(OnGpu)
            forced = force(on_gpu, arrived, sampler.pick(on_gpu, arrived))

    assert gpu.waits == alone.waits <= 6
    assert forced[1:].isfinite().nonzero().tolist() == [
        [place.at - 1, expected[place.job][0].token] for place in places
    ]


def test_more_rows_than_are_chosen_at_once():
    sampler, logits = Sampler(Chooser(VOCABULARY, ())), torch.randn(600, VOCABULARY)
    method = cloudpickle.dumps(Method())
    sampler.update(
        [Order(k, DecodingRow((), k, True), Decoding(1), method, (1,)) for k in range(600)]
    )

    picks = sampler.pick(logits, [Place(job, 0, 1, job) for job in range(600)])

    assert [picks[job].token for job in range(600)] == logits.argmax(1).tolist()
    assert len({id(work.method) for work in sampler.work.values()}) == 1
