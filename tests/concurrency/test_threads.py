"""Several series are produced at once, in order, and within a limit on memory."""

import random
import threading
import time

import pytest

from sharder.concurrency.threads import Series, chained
from tests.helpers import wait_for


def one(item):
    return 1


def counting(produced, name, count, error=None):
    for number in range(count):
        produced.append((name, number))
        yield name, number
    if error:
        raise error


def test_items_keep_their_order():
    rng = random.Random(0)
    for _ in range(100):
        counts = rng.choices([0, 1, 3, 20], k=rng.randrange(6))
        all_series = [Series(counting([], name, count)) for name, count in enumerate(counts)]
        found = list(chained(all_series, rng.randint(1, 4), one, rng.randrange(10)))
        assert found == [(name, number) for name, count in enumerate(counts) for number in range(count)]


def test_series_are_produced_at_the_same_time():
    together = threading.Barrier(3, timeout=30)
    assert sorted(chained([Series(together.wait() for _ in "a") for _ in range(3)], 3, one, 10)) == [0, 1, 2]


def test_only_a_few_items_wait_and_closing_ends_the_threads():
    produced, num_threads = [], threading.active_count()
    items = chained([Series(counting(produced, name, 1000)) for name in range(5)], 3, one, 10)
    assert next(items) == (0, 0)
    wait_for(lambda: len(produced) >= 11)
    time.sleep(0.05)
    assert len(produced) <= 15 and max(produced)[0] <= 2
    items.close()
    wait_for(lambda: threading.active_count() <= num_threads)


def test_a_series_that_is_not_due_waits_for_its_turn():
    produced = []
    list(chained([Series(counting(produced, name, 50), is_due=lambda: False) for name in range(3)], 3, one, 100))
    assert produced == sorted(produced) and len(produced) == 150


def test_an_error_comes_after_all_earlier_items():
    found = []
    with pytest.raises(KeyError):
        found.extend(chained([Series(counting([], 0, 50)), Series(counting([], 1, 2, KeyError()))], 2, one, 10))
    assert len(found) == 52
