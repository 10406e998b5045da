"""Processes that are all alive, but would wait for each other for ever. Two threads stand in for them."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from ipu_core.processes import Launch
from ipu_core.processes.lifeline import Lifeline


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr("ipu_core.processes.lifeline._TICK", 0.05)
    address = queue.Queue()
    with ThreadPoolExecutor() as threads:
        accepting = threads.submit(Lifeline, Launch("mpirun", 0, 2), "127.0.0.1", address.put)
        second = Lifeline(Launch("mpirun", 1, 2), "127.0.0.1", lambda _: address.get(timeout=60))
        first = accepting.result()
        yield first, second, threads
        first.leave(0)
    second.leave(0)


def test_one_that_is_behind_is_waited_for_and_one_in_another_collective_is_not(pair):
    first, second, _ = pair
    first.place, second.place = (5, "a sum"), (4, "a gather")
    first.await_failure(0.3)
    assert first.failure is second.failure is None
    second.place = (5, "a gather")
    for each in (first, second):
        each.await_failure(60)
        assert "waits in a gather" in each.failure.message and "waits in a sum" in each.failure.message


def test_one_that_has_ended_early_is_not_waited_for(pair):
    first, second, threads = pair
    first.place, second.place = (5, "a sum"), (4, "a gather")
    threads.submit(second.await_first_process)
    first.await_failure(60)
    assert "Process 1 of 2 has ended, while process 0 waits in a sum" in first.failure.message
