"""The lock on a run in S3, against seaweedfs."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalray.errors import EvalrayError, InputError
from evalray.runs import lock
from evalray.runs.lock import Lease

pytestmark = pytest.mark.storage


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 3)


def attempt(folder):
    lease = Lease(folder)
    try:
        lease.acquire()
    except InputError:
        return None
    return lease


def test_one_of_many_that_start_at_once_gets_it_and_keeps_it(prefix):
    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(attempt, [prefix] * 6))
    time.sleep(lock.EXPIRY_SECONDS + 1)
    assert attempt(prefix) is None
    winner.release()
    assert not prefix.exists()


def test_a_holder_that_was_cut_off_and_replaced_writes_no_more(store, prefix):
    old = attempt(prefix)
    holder = (prefix / lock.NAME).read_bytes().split()[0].decode()
    store.fault = lambda request: 403 if request.headers["x-amz-meta-holder"] == holder else None
    new = attempt(prefix)
    with pytest.raises(EvalrayError, match="Another run has taken over"):
        old.confirm()
    old.release()
    assert attempt(prefix) is None
    new.release()


def test_an_outage_that_nobody_used_costs_nothing(store, prefix):
    lease = attempt(prefix)
    store.fault = lambda _: 403
    time.sleep(lock.EXPIRY_SECONDS)
    with pytest.raises(EvalrayError, match="Cannot read"):
        lease.confirm()
    store.fault = lambda _: None
    lease.confirm()
    lease.release()


@pytest.mark.parametrize("fault", ["no conditional writes", "a lost reply"])
def test_awkward_stores(store, prefix, fault):
    lost = ["no reply"]

    def misbehave(request):
        if request.command != "PUT":
            return None
        if fault == "a lost reply":
            return lost.pop() if lost else None
        return 501 if "If-Match" in request.headers or "If-None-Match" in request.headers else None

    store.fault = misbehave
    lease = attempt(prefix)
    assert lease
    assert attempt(prefix) is None
    lease.release()
