"""The parts of the vLLM back end that work without vLLM."""

import cloudpickle
import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from evalray.errors import InputError
from evalray.methods import DecodingRow, Method, parse_method
from evalray.models import Decoding, ModelSettings
from evalray.models.checkpoint import Checkpoint, Repository, find_checkpoint
from evalray.models.sampling import Chooser
from evalray.models.vllm_backend import can_run, check_engine_args
from evalray.models.vllm_backend.arguments import engine_arguments, find_adapter
from evalray.models.vllm_backend.sampler import Order, Place, Sampler
from tests.models.contract import zoo

VOCABULARY, STEPS = 40, 4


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
        ("speculative-config", '{"method": "ngram"}', "one token at a time"),
        ("generation_config", "auto", "checkpoint"),
        ("tensor_parallel_size", 2, "--tp-size"),
        ("hf_token", "hf_secret", "HF_TOKEN"),
    ],
)
def test_arguments_that_would_change_results_or_have_a_flag_are_refused(key, value, advice):
    with pytest.raises(InputError, match=advice) as refusal:
        check_engine_args(settings(engine_arg={key: value}))
    assert "secret" not in str(refusal.value)


def test_settings_and_the_pinned_revision_reach_vllm():
    checkpoint = Checkpoint("m", Repository("harbour/model", "c0ffee"), {}, frozenset(), True)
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

    assert engine_arguments(checkpoint, chosen, "bfloat16").items() >= wanted.items()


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


@pytest.mark.parametrize(("version", "suits"), [("0.35.1", True), ("0.29.0", False)])
def test_auto_passes_over_another_release_of_vllm(tmp_path, monkeypatch, version, suits):
    installed = tmp_path / f"vllm-{version}.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = Checkpoint("m", Repository("harbour/model", "c0ffee"), {}, frozenset(), False)

    assert can_run(checkpoint, settings(dtype="bfloat16"), "cuda") == suits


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
        [Order(k, DecodingRow((), k, True), decoding, method, lengths) for k in range(jobs)], []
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


def test_more_rows_than_are_chosen_at_once():
    sampler, logits = Sampler(Chooser(VOCABULARY, ())), torch.randn(600, VOCABULARY)
    method = cloudpickle.dumps(Method())
    sampler.update(
        [Order(k, DecodingRow((), k, True), Decoding(1), method, (1,)) for k in range(600)], []
    )

    picks = sampler.pick(logits, [Place(job, 0, 1, job) for job in range(600)])

    assert [picks[job].token for job in range(600)] == logits.argmax(1).tolist()
    assert len({id(work.method) for work in sampler.work.values()}) == 1
