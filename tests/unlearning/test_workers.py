"""Two workers against one.

Ray Train takes long to start its workers, so most cases share two plain processes that run the same
loop over gloo.
"""

import multiprocessing
import re
import shlex

import pytest
from transformers import AutoModelForCausalLM

from evalray.errors import EvalrayError, InputError
from evalray.unlearning import Trained, run
from evalray.unlearning.folder import TrainingFolder
from tests import tiny
from tests.commands import EVALRAY
from tests.execution.test_isolated import isolated
from tests.unlearning.results import arguments, assert_same_training, interrupt, train, weights

pytestmark = pytest.mark.cluster

WORKER = """
import os, torch
from evalray.unlearning.loop import train
from evalray.unlearning.process_group import ProcessGroup

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
while True:
    try:
        pipe.send(train(pipe.recv(), ProcessGroup(torch.device("cpu"), rank, 2)))
    except Exception as error:
        pipe.send(error)
"""


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory):
    context = multiprocessing.get_context("spawn")
    meeting = (tmp_path_factory.mktemp("gloo") / "meeting").as_uri()
    pipes, processes = [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        names = {"pipe": theirs, "rank": rank, "meeting": meeting}
        pipes.append(ours)
        processes.append(context.Process(target=exec, args=(WORKER, names), daemon=True))
        processes[-1].start()

    def hand_over(job, *_):
        for pipe in pipes:
            pipe.send(job)
        assert all(pipe.poll(120) for pipe in pipes)
        if errors := [error for pipe in pipes if (error := pipe.recv())]:
            raise errors[0]

    def train_on_two(settings, **changes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(run, "_train", hand_over)
            return train(settings, workers=2, **changes)

    yield train_on_two
    for process in processes:
        process.terminate()


@pytest.mark.parametrize("loss", ["finetune", "ga", "gd", "kl", "po", "npo"])
def test_two_workers_equal_one_whole_or_sharded(settings, on_two_workers, tmp_path, loss):
    """The batch of three is split unevenly, and that of one leaves a worker with nothing."""
    # KL's first step gives some embeddings a gradient of pure rounding, which AdamW magnifies.
    settings |= {"loss": loss, "lora_rank": 4 if loss == "kl" else None}
    alone = train(settings)
    assert_same_training(alone, on_two_workers(settings, output=tmp_path / "whole"))
    sharded = on_two_workers(settings, output=tmp_path / "sharded", shard=True, micro_batch_size=1)
    assert_same_training(alone, sharded)


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_a_tied_bfloat16_model_is_sharded(settings, on_two_workers, tmp_path, lora_rank):
    model = tiny.make_model(tmp_path / "model", tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    settings |= {"model": model, "loss": "npo", "lora_rank": lora_rank}
    sharded = {"shard": True, "gradient_checkpointing": True}
    alone = train(settings)
    assert_same_training(alone, on_two_workers(settings | sharded, output=tmp_path / "full"))

    half = on_two_workers(settings | sharded, output=tmp_path / "half", dtype="bfloat16")
    for ours, theirs in zip(half.log, alone.log, strict=True):
        assert ours.cross_entropy == pytest.approx(theirs.cross_entropy, rel=0.02)


def test_one_worker_resumes_what_sharded_ones_saved_on_diverging(
    settings, on_two_workers, tmp_path
):
    settings |= {"loss": "ga", "batch_size": 7, "epochs": 6}
    alone = train(settings, output=tmp_path / "alone")
    limit = alone.log[3].cross_entropy["forget"] + 0.01
    with pytest.raises(EvalrayError, match=r"(?s)diverged after step 4.*of step 3, is kept"):
        on_two_workers(settings, shard=True, save_every=1, max_loss=limit)
    assert weights(settings["output"] / "training/last-good").keys() == weights(alone.path).keys()
    assert_same_training(alone, train(settings))


def test_a_workers_own_error_is_told_rather_than_the_lost_connections_of_the_others(tmp_path):
    from ray.train import WorkerGroupError

    from evalray.unlearning import ray_train

    with pytest.raises(InputError, match="storage that every node has") as unseen:
        ray_train._work({"marker": tmp_path / "elsewhere", "output": tmp_path})
    lost = RuntimeError("Connection closed by peer")
    assert ray_train._explain(WorkerGroupError("", {0: lost, 1: unseen.value})) is unseen.value
    assert "Connection closed" in str(ray_train._explain(WorkerGroupError("", {0: lost})))


def test_ray_train_resumes_on_two_sharded_workers_and_stays_on_loopback(settings, tmp_path):
    settings |= {"loss": "npo"}
    alone = train(settings, output=tmp_path / "alone")
    interrupt(settings, after=2, save_every=1)
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,listen,connect,sendto"]
    command = [*EVALRAY, *arguments(settings, workers=2, shard=True, save_every=2)]
    isolated(shlex.join(map(str, [*trace, "-o", tmp_path / "trace", *command])))

    folder = TrainingFolder(settings["output"])
    assert_same_training(alone, Trained(folder.path, folder.read_log()))
    assert {path.name for path in folder.training.glob("*")} <= {
        ".lock",
        "losses.jsonl",
        "manifest.json",
    }
    bound, used = {}, set()
    calls = r"^(\d+) +(\w+)\((\d+),(?:.*(?:inet_addr\(|AF_INET6, )\"(.*?)\")?"
    for thread, call, socket, host in re.findall(calls, (tmp_path / "trace").read_text(), re.M):
        if call == "bind":
            bound[thread, socket] = host
        else:
            used.add(bound.get((thread, socket), "") if call == "listen" else host)
    hosts = {host.removeprefix("::ffff:") for host in used if host}
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1"}
