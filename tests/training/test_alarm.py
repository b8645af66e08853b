"""Saving by the clock."""

import itertools

import jax
import pytest
from helpers import assert_trees_close, saved_steps, train_tiny

import vit_jax
from vit_jax.runtime import hosts
from vit_jax.training import alarm
from vit_jax.training.workdir.saving import CheckpointWriter


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("pace", [0.05, 3, 100])
def test_it_rings_in_time_and_seldom_asks_the_other_hosts(monkeypatch, count, pace):
    now, looks, rings = [0.0], [], [0.0]
    monkeypatch.setattr(alarm.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(jax, "process_count", lambda: count)
    monkeypatch.setattr(hosts, "on_leader", lambda look: looks.append(1) or look())
    clock = alarm.Alarm(480)
    for step in range(round(2000 / pace)):
        now[0] += pace * (step > 1)  # The first two are only queued.
        if clock.rings():
            rings.append(now[0])
            clock.restart()
    gaps = [after - before for before, after in itertools.pairwise(rings)]
    assert len(gaps) >= 4 and 400 <= min(gaps) <= max(gaps) <= 500
    assert count == 1 or len(looks) < 2000 / 4


def test_a_timed_checkpoint_resumes_and_pushes_no_other_out(
    tmp_path, colours, trained, monkeypatch
):
    save = CheckpointWriter.save

    def preempted(writer, step, *arguments, **options):
        if step == 10:
            raise InterruptedError
        save(writer, step, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(CheckpointWriter, "save", preempted)
        train_tiny(tmp_path, colours, checkpoint_minutes=1e-9, keep_checkpoints=1)
    assert saved_steps(tmp_path) == [6, 9]
    train_tiny(tmp_path, colours)
    assert saved_steps(tmp_path) == [6, 12]
    assert_trees_close(vit_jax.read_variables(tmp_path), vit_jax.read_variables(trained), 0)
