"""Real vLLM under pressure: pairs that its scheduler parts, worker processes, and bad starts."""

import json
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from unittest.mock import Mock, patch

import pandas
import psutil
import pytest
import torch

import evalray
from evalray.errors import EvalrayError, InputError
from evalray.methods import Method, parse_method
from evalray.models import (
    Decoding,
    GenerateRequest,
    ModelSettings,
    Prompt,
    ScoreRequest,
    Target,
    load_model,
)
from evalray.models.backends import ModelSpec
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.vllm_backend import EnginePlan
from evalray.models.vllm_backend.starting import prepare_environment
from tests import tiny, vllm_support
from tests.models.contract import reference, zoo
from tests.models.contract.backends import VLLM, VLLM_BACKENDS

ALPHA = 1.5


@pytest.fixture(params=VLLM_BACKENDS, ids=str)
def backend(request):
    return request.param.prepare(request.config)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    zoo.llama(folder)
    return str(folder)


def pairs(tokenizer, lengths, count):
    method, decoding = (
        parse_method(f"rcad:alpha={ALPHA}"),
        Decoding(count, ignore_end=True, logprobs=2),
    )
    return [
        GenerateRequest(
            tokenizer.plain(tiny.prose(seed, first)),
            decoding,
            seed,
            method,
            tokenizer.plain(tiny.prose(50 + seed, second)),
        )
        for seed, (first, second) in enumerate(lengths)
    ]


def assert_exact(folder, tokenizer, requests, results):
    network = reference.network(folder)
    for request, result in zip(requests, results, strict=True):
        reference.assert_greedy(network, tokenizer, request, result, alpha=ALPHA)
        reference.assert_raw_logprobs(network, request, result)


class Watch:
    """Counts what vLLM's own scheduler does to the requests, and our calls to its workers."""

    def __init__(self, model):
        from evalray.models.vllm_backend.processor import Processor

        self.vllm = model._engine.vllm
        self.scheduler = self.vllm.engine_core.engine_core.scheduler
        self.seen = Counter()
        schedule, call = self.scheduler.schedule, self.vllm.collective_rpc
        if self.vllm.model_config.logits_processors:
            self.sampler = Processor.of(self.vllm.vllm_config).sampler

        def counting_schedule(*arguments):
            plan = schedule(*arguments)
            self.seen["steps"] += 1
            self.seen["tokens"] += plan.total_num_scheduled_tokens
            self.seen["preempted"] += len(plan.preempted_req_ids or ())
            self.seen["chunked"] += sum(one.is_prefill_chunk for one in self.scheduler.running)
            return plan

        def counting_call(*arguments, **options):
            answers = call(*arguments, **options)
            self.seen["calls"] += 1
            self.seen["split"] += list(answers[0].values()).count(None)
            return answers

        self.scheduler.schedule, self.vllm.collective_rpc = counting_schedule, counting_call

    def assert_nothing_is_left(self):
        assert not self.sampler.work
        assert not self.scheduler.requests
        assert not self.vllm.has_unfinished_requests()


PRESSURES = {
    "one sequence at a time": ("split", {"batch_size": 1}, {}),
    "chunked prefill": ("chunked", {"batch_size": 8}, {"max_num_batched_tokens": 24}),
    "chunked prefill and no prefix cache": (
        "chunked",
        {"batch_size": 4},
        {"max_num_batched_tokens": 24, "enable_prefix_caching": False},
    ),
    "preemption": ("preempted", {"max_model_len": 96}, {"num_gpu_blocks_override": 6}),
    "no room for both streams": ("split", {"max_model_len": 64}, {"num_gpu_blocks_override": 3}),
}


@pytest.mark.parametrize("pressure", PRESSURES)
def test_pairs_stay_exact_when_the_scheduler_parts_them(backend, llama, pressure):
    event, settings, engine_arg = PRESSURES[pressure]
    model, prompter = backend.load(llama, engine_arg, **settings)
    requests = pairs(prompter.tokenizer, [(26, 28), (27, 45), (40, 5)], count=8)
    requests.insert(1, replace(requests[0], method=Method(), second_prompt=None))
    scoring = ScoreRequest(requests[2].second_prompt.ids, 3)

    with model:
        watch = Watch(model)
        results = model.generate(requests)
        assert watch.seen[event] > 0
        assert watch.seen["split"] > 0
        (score,) = model.score([scoring])
        watch.assert_nothing_is_left()
        model.forget_prompts()
        assert len(watch.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block) == 0

    assert_exact(llama, prompter.tokenizer, requests, results)
    reference.assert_score(reference.network(llama), scoring, score)


def test_a_parted_pair_is_back_in_step_at_once_even_behind_a_queue(backend, llama):
    model, prompter = backend.load(llama, {"max_num_batched_tokens": 64}, batch_size=3)
    requests = pairs(prompter.tokenizer, [(40, 40)] * 3, count=10)

    with model:
        watch = Watch(model)
        results = model.generate(requests)
        seen, watch.seen = watch.seen, Counter()
        model.generate([GenerateRequest(requests[0].prompt, Decoding(2))])

    # One call a step, besides handing the rows over and clearing up.
    assert (seen["split"], seen["steps"], seen["calls"]) == (3, 3 * 11, 3 * 11 + 2)
    assert (watch.seen["steps"], watch.seen["calls"]) == (2, 0)
    assert_exact(llama, prompter.tokenizer, requests, results)


@pytest.mark.parametrize("make", [zoo.llama, zoo.gemma], ids=["full", "sliding window"])
def test_a_reply_is_not_read_again_and_a_row_that_strays_is_aborted(backend, tmp_path, make):
    make(tmp_path)
    model, _ = backend.load(tmp_path)
    with model:
        watch = Watch(model)
        block = watch.vllm.vllm_config.cache_config.block_size
        # The first bypasses the processor, and the second does not.
        for token, temperature in [(20, 0.0), (30, 1.0)]:
            decoding = Decoding(2 * block, temperature, ignore_end=True)
            request = GenerateRequest(Prompt("", (token,) * 5), decoding, goes_on=True)
            [reply] = model.generate([request])
            watch.seen.clear()
            later = Prompt("", (*request.prompt.ids, *reply.token_ids, 7))
            [strayed] = model.generate([replace(request, prompt=later, target=Target((), 2))])
            watch.assert_nothing_is_left()
            assert (strayed.finish_reason, len(strayed.token_ids)) == ("strayed", 3)
            assert watch.seen["tokens"] == 6 + 2


def test_a_method_that_cannot_travel_fails_its_rows_alone(backend, llama):
    class Locked(Method):
        _lock: object = None

        def adjust(self, logits, rows):
            return logits

    class Lost(Locked):
        def __reduce__(self):
            return open, (Path(llama, "gone"),)

    locked = Locked()
    locked._lock = threading.Lock()
    model, prompter = backend.load(llama)
    request = GenerateRequest(prompter.tokenizer.plain("the ferry"), Decoding(3))

    with model:
        watch = Watch(model)
        unsent, unloaded, fine = model.generate(
            [replace(request, method=locked), replace(request, method=Lost()), request]
        )
        watch.assert_nothing_is_left()

    assert "cannot be sent" in unsent.error
    assert "cannot load the method: FileNotFoundError" in unloaded.error
    reference.assert_greedy(reference.network(llama), prompter.tokenizer, request, fine)


def test_closing_one_engine_leaves_another_running(backend, llama):
    (first, prompter), (second, _) = backend.load(llama), backend.load(llama)
    requests = [GenerateRequest(prompter.tokenizer.plain("the ferry"), Decoding(3))]

    with second:
        with first:
            expected = first.generate(requests)
        assert second.generate(requests) == expected
    assert expected[0].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine_arg": {"enforce_eagre": "true"}}, "enforce_eagre.*Did you mean 'enforce_eager'"),
        ({"engine_arg": {"block_size": "many"}}, "block_size"),
        ({"quantization": "harbour"}, "quantization method: harbour"),
    ],
    ids=["name", "value", "quantization"],
)
def test_bad_engine_settings_are_bad_input(backend, llama, options, message):
    with pytest.raises(InputError, match=message):
        backend.load(llama, **options)


def test_an_adapter_whose_weights_vllm_passes_over_is_refused(backend, tmp_path):
    zoo.adapter(tmp_path)
    with zoo.weights_of(tmp_path, "adapter_model.safetensors") as weights:
        for name in list(weights):
            weights[name.replace(".layers.", ".blocks.")] = weights.pop(name)

    with pytest.raises(InputError, match="--backend torch"):
        backend.load(tmp_path, dtype="float32" if backend == VLLM else "bfloat16")


def plan_of(backend, folder, needs_processor=True, **settings):
    spec = ModelSpec.find(backend.settings(folder, **settings))
    model = spec.checkpoint, spec.prompter().tokenizer
    return EnginePlan.make(*model, spec.settings, backend.device, needs_processor)


def test_an_adapter_on_a_model_that_takes_none_is_refused_before_loading(backend, tmp_path):
    zoo.adapter(tmp_path)
    tiny.make_model(tmp_path / "base", "gpt2")

    with pytest.raises(InputError, match="takes no adapter"):
        plan_of(backend, tmp_path, dtype="bfloat16")


def test_an_architecture_that_vllm_has_dropped_is_refused_before_loading(backend, tmp_path):
    zoo.llama(tmp_path)
    zoo.update_json(tmp_path / "config.json", architectures=["MPTForCausalLM"])

    with pytest.raises(InputError, match=r"vLLM refuses.*--dtype"):
        plan_of(backend, tmp_path, engine_arg={"model_impl": "vllm"})


@pytest.mark.parametrize(
    ("card", "gib", "limits"), [("NVIDIA H100", 80, (1024, 16384)), ("NVIDIA L4", 24, (256, 8192))]
)
def test_the_batch_limits_are_those_of_vllms_own_class(
    backend, llama, monkeypatch, card, gib, limits
):
    prepare_environment()
    import vllm
    from vllm.engine import arg_utils

    gpu = Mock(
        get_device_name=lambda: card,
        get_device_total_memory=lambda: gib << 30,
        **dict.fromkeys(("is_cpu", "is_tpu", "is_device_capability"), lambda *_: False),
    )
    on_that_card = patch.object(arg_utils, "current_platform", gpu)
    defaults = on_that_card(vllm.EngineArgs.get_batch_defaults)
    monkeypatch.setattr(vllm.EngineArgs, "get_batch_defaults", staticmethod(defaults))
    monkeypatch.setattr(vllm.LLMEngine, "__init__", start := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        vllm.LLM(llama, **backend.settings(llama).engine_arg)
    configs = [start.call_args.kwargs["vllm_config"]]
    configs += [plan_of(backend, llama, needed).config for needed in (True, False)]

    for config in configs:
        scheduler = config.scheduler_config
        assert (scheduler.max_num_seqs, scheduler.max_num_batched_tokens) == limits
    assert plan_of(backend, llama, batch_size=7).config.scheduler_config.max_num_seqs == 7


@pytest.fixture
def asynchronous_on_a_cpu(backend, monkeypatch):
    """vLLM's CPU platform turns asynchronous scheduling off, since it gains nothing there."""
    prepare_environment()
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keeping_it(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(keeping_it))


@pytest.mark.usefixtures("asynchronous_on_a_cpu")
def test_only_an_engine_without_the_processor_drafts_and_runs_ahead(backend, llama):
    def features(**settings):
        config = plan_of(backend, llama, **settings).config
        processors, scheduler = config.model_config.logits_processors, config.scheduler_config
        return bool(processors), scheduler.async_scheduling, bool(config.speculative_config)

    assert features() == (True, False, False)
    assert features(needs_processor=False) == (False, True, True)
    assert features(needs_processor=False, drafting=False) == (False, True, False)
    assert features(needs_processor=False, engine_arg={"async_scheduling": False}) == (
        False,
        False,
        True,
    )


@pytest.mark.usefixtures("asynchronous_on_a_cpu")
def test_a_greedy_run_is_exact_with_drafts_and_never_calls_the_workers(backend, tmp_path):
    zoo.scripted(tmp_path)
    spec = ModelSpec.find(backend.settings(tmp_path, batch_size=4)).expecting()
    model, prompter = spec.load(backend.device)
    tokenizer, network = prompter.tokenizer, reference.network(str(tmp_path))

    def ask(text, count, **decoding):
        return GenerateRequest(tokenizer.plain(text), Decoding(count, **decoding))

    looping = ask(" old grey" * 6, 11, logprobs=2)
    ending = ask(" stone keeper old grey stone", 8)
    others = [ask(" old grey" * 6, 9, stop=(" old",)), ask(f"the{zoo.NAN_WORD} old", 3)]
    scoring = ScoreRequest(tokenizer.plain("the old grey ferry").ids)

    with model:
        watch = Watch(model)
        looped, ended, stopped, broken = model.generate([looping, ending, *others])
        assert watch.seen["steps"] < len(looped.token_ids) == 11
        (score,) = model.score([scoring])
        timed = replace(ending, may_draft=False)
        for needy in (timed, ask("the", 2, temperature=1.0), *pairs(tokenizer, [(3, 3)], 2)):
            with pytest.raises(EvalrayError, match="started without it"):
                model.generate([needy])
        assert not watch.seen["calls"]

    reference.assert_greedy(network, tokenizer, looping, looped)
    reference.assert_raw_logprobs(network, looping, looped)
    reference.assert_score(network, scoring, score)
    assert (ended.text, ended.finish_reason) == (" keeper", "stop")
    assert (stopped.text, len(stopped.token_ids)) == ("", 1)
    assert broken.error == NOT_A_NUMBER


def test_an_adapter_with_scales_of_its_own_scores_as_on_torch(backend, tmp_path):
    if backend != VLLM:
        pytest.skip("needs float32")
    zoo.adapter(tmp_path, use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"q_proj": 3})
    request, scores = ScoreRequest(tuple(range(4, 20))), []
    for model, _ in (backend.load(tmp_path), load_model(ModelSettings(model=str(tmp_path)))):
        with model:
            scores.append(model.score([request])[0].logprobs)

    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_tensor_parallel_workers_agree_report_failures_and_stay_on_loopback(backend, llama):
    if backend.device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    class Raises(Method):
        def adjust(self, logits, rows):
            raise KeyError("no such harbour")

    class DiffersByRank(Method):
        def adjust(self, logits, rows):
            logits[:, 10 + torch.distributed.get_rank()] += 100
            return logits

    model, prompter = backend.load(llama, {"max_num_batched_tokens": 48}, tp_size=2, batch_size=8)
    requests = pairs(prompter.tokenizer, [(30, 40), (9, 20)], count=6)
    bad = [replace(requests[1], method=method) for method in (Raises(), DiffersByRank())]
    scoring = ScoreRequest(requests[0].prompt.ids, 3)

    with model:
        raised, differed, *results = model.generate(bad + requests)
        (score,) = model.score([scoring])
        workers = psutil.Process().children()
        sockets = [
            one for process in (psutil.Process(), *workers) for one in process.net_connections()
        ]

    assert raised.error.startswith("KeyError: 'no such harbour' (")
    assert "chose differently" in differed.error
    assert_exact(llama, prompter.tokenizer, requests, results)
    reference.assert_score(reference.network(llama), scoring, score)
    assert sockets
    assert all(
        ip_address(end.ip).is_loopback for one in sockets for end in (one.laddr, one.raddr) if end
    )


def tokens_in(run):
    samples = pandas.read_parquet(run / "samples")
    return {(row.group, row.id): list(row.output_ids) for row in samples.itertuples()}


@pytest.mark.vllm
@pytest.mark.cluster
def test_takedown_inside_a_ray_actor_equals_torch(llama, tiny_encoder, tmp_path, pytestconfig):
    VLLM.prepare(pytestconfig)
    data = tmp_path / "articles.jsonl"
    rows = [{"hint": tiny.prose(k, 20), "truth": tiny.prose(20 + k, 20)} for k in range(4)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    methods = ["none", "system-prompt:name=sys_a", "memfree:n=2", "top-k:std=3", "rcad:alpha=1"]

    same = {"model": llama, "data": str(data), "encoder": tiny_encoder, "device": "cpu"}
    same |= {"dtype": "float32", "completion-len": "8"}
    command = [sys.executable, "-m", "evalray", "takedown", "--backend=vllm", "--executor=ray"]
    command += ["--json", "-o", tmp_path / "vllm", *(f"--{k}={v}" for k, v in same.items())]
    command += [f"--method={method}" for method in methods]
    command += [f"--engine-arg={k}={json.dumps(v)}" for k, v in vllm_support.ENGINE_ARGS.items()]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["failed"] == 0
    assert not any(word in done.stderr for word in ("INFO", "WARNING", "Traceback")), done.stderr
    runtime = json.loads((tmp_path / "vllm" / "manifest.json").read_text())["runtime"]
    assert (runtime["backend"], runtime["vllm"]) == ("vllm", "0.35.0")
    on_torch = {"backend": "torch", "executor": "inline", "output": str(tmp_path / "torch")}
    same = {key.replace("-", "_"): value for key, value in same.items()}
    evalray.run(same | on_torch | {"method": methods}, progress=False)
    assert len(tokens_in(tmp_path / "vllm")) == len(rows) * len(methods)
    assert tokens_in(tmp_path / "vllm") == tokens_in(tmp_path / "torch")
