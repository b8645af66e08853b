"""The compilation cache, the trace and the logged utilisation."""

import os

import jax
import numpy as np
import pytest
from helpers import metrics, start_command, tiny_command, train_tiny

import vit_jax
from vit_jax.runtime.macs import count_macs
from vit_jax.training import profiling


@pytest.mark.slow
def test_a_second_launch_compiles_nothing_but_an_entry_that_a_kill_cut_short(
    tmp_path, colours, monkeypatch
):
    for name in [name for name in os.environ if name.startswith("JAX_") and "CACHE" in name]:
        monkeypatch.delenv(name)
    cache = dict(VIT_JAX_CACHE=str(tmp_path / "cache"), JAX_EXPLAIN_CACHE_MISSES="1")

    def compiled(name):
        with start_command(tiny_command(tmp_path / name, colours), environment=cache) as job:
            assert job.wait(300) == 0
            assert "Error" not in job.errors()
            return job.errors().count("PERSISTENT COMPILATION CACHE MISS")

    assert compiled("first") > 2
    (entry,) = (tmp_path / "cache/compiled").glob("jit_create*-cache")
    whole = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[:100])
    entry.with_name(entry.name.replace("-cache", "-atime")).unlink()
    assert compiled("second") == 1
    assert entry.stat().st_size > whole / 2
    assert metrics(tmp_path / "second", "train/loss") == metrics(tmp_path / "first", "train/loss")


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "traced"), [(2, 2), (100, 9)])
def test_a_trace_holds_the_steps_asked_for_and_changes_nothing(
    tmp_path, colours, trained, asked, traced
):
    train_tiny(tmp_path, colours, profile_steps=asked)
    (file,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert sum(event.name == "train_step" for event in events) == traced
    assert metrics(tmp_path, "train/loss") == metrics(trained, "train/loss")
    assert not (trained / "plugins").exists()


def test_utilisation_is_the_models_work_over_the_peak(tmp_path, colours, monkeypatch):
    assert 1e8 < profiling.peak_flops("float32") < 1e17
    monkeypatch.setattr(profiling, "peak_flops", lambda dtype: 1e9)
    last = train_tiny(tmp_path, colours, log_every=4)
    net, image = vit_jax.load(tmp_path), np.zeros((1, 8, 12, 3), np.float32)
    macs = count_macs(jax.make_jaxpr(net.model.apply)(net.variables, image).jaxpr)
    expected = 3 * 2 * macs * last["train/examples_per_second"] / 1e9
    assert last["train/utilisation"] == pytest.approx(expected)
