"""Jobs that join a running batch, are read as they grow, are cancelled, or see a method change."""

import math
import threading
from dataclasses import replace

import pytest

from evalray.methods import Method
from evalray.models.engine import CANCELLED
from evalray.models.job import Job, StreamDecoder
from tests import tiny


class Ban(Method):
    _tokens: tuple = ()

    def adjust(self, logits, rows):
        logits[:, list(self._tokens)] = -math.inf
        return logits


class Halves(Method):
    def mix(self, logits, second):
        return logits - second / 2


def started(subject, request, at_token=None):
    """`at_token(job)` runs on the engine's thread, so it falls between two known steps."""
    job = Job(request, subject.tokenizer, lambda _: at_token and not job.done and at_token(job))
    subject.model.start(job)
    return job


def long_request(subject, seed, count=10, **options):
    return subject.request(tiny.prose(seed, 8), count, ignore_end=True, **options)


def test_a_job_is_read_in_pieces_that_join_to_the_finished_text(load):
    subject, pieces = load("llama"), []
    request = long_request(subject, 1)
    job = Job(request, subject.tokenizer, lambda _: pieces.append(reader.read().text))
    reader = StreamDecoder(job, subject.tokenizer)

    subject.model.start(job)

    result = job.result.result(60)
    assert result == subject.model.generate([request])[0]
    assert "".join(pieces) + reader.read().text == result.text
    assert sum(map(bool, pieces)) > 2


@pytest.mark.parametrize("streams", [1, 2])
def test_a_cancelled_job_stops_at_once_and_leaves_its_neighbours_and_its_seat(load, streams):
    subject = load("llama")
    doomed = long_request(subject, 1, 100)
    if streams == 2:
        doomed = replace(doomed, method=Halves(), second_prompt=doomed.prompt)
    neighbour = long_request(subject, 2)

    def cancel_at_three(job):
        if len(job.row.generated) == 3:
            subject.model.cancel(job)

    # More streams than the engine has seats, so some wait for those that cancelling frees.
    jobs = [started(subject, doomed, cancel_at_three) for _ in range(18 // streams)]
    survivor = started(subject, neighbour)

    assert survivor.result.result(120) == subject.model.generate([neighbour])[0]
    assert {job.result.result(120).error for job in jobs} == {CANCELLED}
    assert {len(job.row.generated) for job in jobs} == {3}


def test_a_job_that_is_cancelled_before_its_turn_never_runs(load):
    subject, late = load("llama"), []
    request = long_request(subject, 1, 3)

    def start_and_cancel(_):
        if not late:
            late.append(started(subject, request))
            subject.model.cancel(late[0])

    first = started(subject, request, start_and_cancel).result.result(60)

    assert (late[0].result.result(60).error, late[0].row.generated) == (CANCELLED, [])
    assert subject.model.generate([request]) == [first]


def test_a_job_under_way_follows_its_methods_new_state(load):
    subject, method = load("llama"), Ban()
    request = long_request(subject, 3, 8, method=method)
    before = subject.model.generate([request])[0].token_ids
    refresh = threading.Thread(target=subject.model.refresh_methods)

    def change_at_four(job):
        if len(job.row.generated) == 4:
            method._tokens = before[4:]
            refresh.start()
            while subject.model._inbox.empty():
                refresh.join(0.001)

    after = started(subject, request, change_at_four).result.result(60).token_ids

    assert after[:4] == before[:4]
    assert len(after) == 8
    assert not set(after[4:]) & set(before[4:])


def test_a_started_job_that_does_not_fit_fails_alone(load):
    subject = load("llama")

    result = started(subject, long_request(subject, 1, 1000)).result.result(60)

    assert "do not fit" in result.error
    assert not subject.model.is_broken
