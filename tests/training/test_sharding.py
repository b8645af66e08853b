"""Where the state lies, and that it does not matter."""

import pytest
from helpers import (
    TINY_RUN,
    assert_trees_close,
    run_python,
    train_tiny,
)

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.runtime import hardware
from vit_jax.training.fitting import fit
from vit_jax.training.task import create_task
from vit_jax.training.workdir.recovery import read_state
from vit_jax.weights import checkpoints


def stepper_for(colours, **fields):
    config = vit_jax.load_config("pretrain:digits", dataset=colours, **TINY_RUN | fields)
    return fit(create_task(config)).stepper


def test_under_fsdp_no_matrix_is_ever_whole_on_a_device(colours, trained):
    stepper = stepper_for(colours, **{"mesh.fsdp": 2, "model.scan": True})
    pretrained = checkpoints.read_arrays(trained / "checkpoints/6")
    created = stepper.create_state(pretrained)
    restored = read_state(trained / "checkpoints/6", stepper.abstract_state)
    for state in (created, restored):
        assert_trees_close(named_leaves(state.model_variables()), pretrained, 0)
        arrays = named_leaves([state, state.model_variables()])
        kernels = [array for name, array in arrays.items() if name.endswith("kernel")]
        assert len(kernels) == 4 * 8
        assert all(2 * x.addressable_shards[0].data.size == x.size for x in kernels)


def test_the_model_axis_splits_heads_and_hidden_units(colours):
    state = stepper_for(colours, **{"mesh.model": 2}).abstract_state
    shards = {name: x.sharding.shard_shape(x.shape) for name, x in named_leaves(state).items()}
    expected = {"attention/query": (16, 1, 8), "attention/out": (1, 8, 16), "mlp/up": (16, 12)}
    for holder in ("variables/params", "optimizer/direction/nu"):
        for layer, shape in expected.items():
            assert shards[f"{holder}/encoder/block_0/{layer}/kernel"] == shape


def test_fsdp_is_derived_from_the_memory(colours, monkeypatch):
    whole = stepper_for(colours).state_bytes
    assert stepper_for(colours, **{"mesh.fsdp": 2}).state_bytes < whole
    for memory, expected in ((8 * whole, 1), (7 * whole, 2), (1, 2)):
        monkeypatch.setattr(hardware, "device_memory", lambda memory=memory: memory)
        assert stepper_for(colours, **{"mesh.fsdp": None}).mesh.shape["fsdp"] == expected


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.slow
def test_stacked_blocks_learn_and_are_saved_as_unrolled_ones(tmp_path, colours, optimizer):
    fields = {"model.depth": 2, "model.qkv_bias": False, "optimizer": optimizer, "total_steps": 4}
    runs = [tmp_path / "scanned", tmp_path / "unrolled"]
    for run, scan in zip(runs, (True, False), strict=True):
        train_tiny(run, colours, **fields, **{"model.scan": scan})
    assert_trees_close(*map(vit_jax.read_variables, runs), 1e-4)
    listed = [checkpoints.read_metadata(run / "checkpoints/4")["arrays"] for run in runs]
    assert listed[0]["optimizer"].keys() == listed[1]["optimizer"].keys()
    assert (runs[0] / "parameters.txt").read_text() == (runs[1] / "parameters.txt").read_text()


ROWS = """
import jax, numpy as np
from vit_jax.runtime import meshes
from jax.sharding import Mesh, NamedSharding
jax.process_count = lambda: 2
mine = set(jax.devices()[:4])
NamedSharding.addressable_devices_indices_map = lambda self, shape: {
    device: place for device, place in self.devices_indices_map(shape).items() if device in mine
}
for order, shape in (([0, 1, 4, 5, 2, 3, 6, 7], (4, 2, 1)), (range(8), (1, 1, 8))):
    with jax.set_mesh(Mesh(np.array(jax.devices())[list(order)].reshape(shape), meshes.AXES)):
        print(meshes.host_rows(8))
"""


def test_a_host_reads_the_rows_of_its_devices_however_they_lie_in_the_mesh():
    assert run_python("-c", ROWS, devices=8).splitlines() == ["[0, 1, 4, 5]", str([*range(8)])]
