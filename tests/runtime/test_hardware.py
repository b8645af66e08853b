"""What a user is told whose accelerator jax cannot see."""

import re

import jax
import pytest
from jax._src import hardware_utils

import vit_jax
from vit_jax.runtime import hardware


@pytest.mark.parametrize(
    ("chips", "gpu", "platforms", "expected"),
    [
        (0, True, None, "an NVIDIA GPU.*pip install 'jax.cuda13.==VERSION'.*cuda12"),
        (4, False, None, "a TPU.*pip install 'jax.tpu.==VERSION'"),
        (0, True, "cpu", "$"),
        (0, False, None, "$"),
    ],
)
def test_an_idle_accelerator_gets_a_command(monkeypatch, chips, gpu, platforms, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "TPU_CHIPS", chips)
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: gpu)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": platforms})
    message = hardware.unseen_accelerator().removeprefix("This machine has ")
    assert re.match(expected.replace("VERSION", jax.__version__), message)


def test_a_backend_that_cannot_start_is_a_clear_error(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'tpu'.\nMore.")

    monkeypatch.setattr(jax, "devices", fail)
    monkeypatch.setattr(hardware, "TPU_CHIPS", 4)
    with pytest.raises(vit_jax.UserError, match=r"backend 'tpu'\. Run pip install"):
        hardware._real_devices.__wrapped__()
