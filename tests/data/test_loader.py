import threading

import numpy as np
import pytest

from vit_jax.core import machine
from vit_jax.data import loader
from vit_jax.data.loader import evaluation_batches, prefetch, training_batches


def batches(seed=0):
    def transform(item, rng):
        return {"item": item, "noise": rng.random()}

    return training_batches(range(10), transform, batch=4, seed=seed)


def column(data, name, steps):
    return np.concatenate([data[step][name] for step in steps]).tolist()


def test_every_epoch_shows_every_example_once_in_a_new_order_with_new_noise():
    items = column(batches(), "item", range(5))
    assert sorted(items[:10]) == sorted(items[10:]) == list(range(10))
    assert items[:10] != items[10:]
    assert len(set(column(batches(), "noise", range(5)))) == 20


@pytest.mark.parametrize("name", ["item", "noise"])
def test_a_batch_depends_on_seed_and_step_alone(name):
    with prefetch(batches()[3:6]) as stream:
        streamed = np.concatenate([batch[name] for batch in stream]).tolist()
    assert streamed == column(batches(), name, [3, 4, 5])
    assert streamed != column(batches(seed=1), name, [3, 4, 5])


def test_two_hosts_read_the_halves_of_one_hosts_batch(monkeypatch):
    whole, halves = column(batches(), "noise", [7]), []
    for rows in ([0, 2], [1, 3]):
        monkeypatch.setattr(loader, "host_rows", lambda batch, rows=rows: rows)
        halves.append(column(batches(), "noise", [7]))
    assert halves == [whole[::2], whole[1::2]]


def test_evaluation_masks_the_filling():
    data = evaluation_batches(range(10), lambda item: {"item": item}, batch=4)
    assert len(data) == 3
    assert column(data, "item", range(3))[:10] == list(range(10))
    assert column(data, "mask", range(3)) == [True] * 10 + [False] * 2


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    unlimited = machine.usable_cores(), machine.usable_memory()
    for cpu, memory, expected in [("max", "max", unlimited), ("50000", "4096", (1, 4096))]:
        (tmp_path / "cpu.max").write_text(f"{cpu} 100000\n")
        (tmp_path / "memory.max").write_text(f"{memory}\n")
        assert (machine.usable_cores(), machine.usable_memory()) == expected


def test_later_batches_are_read_while_the_consumer_is_busy():
    read_ahead = threading.Event()

    def transform(item):
        if item == 5:
            read_ahead.set()
        return {"item": item}

    with prefetch(evaluation_batches(range(10), transform, batch=2)) as stream:
        next(stream)
        assert read_ahead.wait(60)
