"""Float32 means float32, on the devices that would round it."""

import re

import jax
import pytest
from helpers import SMALL, random_inputs, random_net, random_pixels
from step_helpers import classifier

import vit_jax
from vit_jax import analysis
from vit_jax.analysis import probing
from vit_jax.runtime import hardware


def is_exact(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return bool(products) and all("HIGHEST" in line for line in products)


@pytest.fixture(autouse=True)
def as_on_a_tpu(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "tpu")
    with jax.default_matmul_precision(None):  # The tests otherwise ask for the highest.
        yield


@pytest.fixture
def net():
    return random_net("vit", **SMALL | dict(depth=1))


def test_a_loaded_model_is_exact_unless_the_user_tells_jax_otherwise(net):
    images = random_inputs(net)
    assert is_exact(jax.jit(net).lower(images).as_text())
    assert not is_exact(jax.jit(net.model.apply).lower(net.variables, images).as_text())
    with jax.default_matmul_precision("default"):
        assert not is_exact(jax.jit(net).lower(images).as_text())


def test_an_export_is_exact_wherever_it_was_written(net, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "cpu")
    vit_jax.export(net, tmp_path / "out", "stablehlo")
    program = jax.export.deserialize(bytearray((tmp_path / "out/model.stablehlo").read_bytes()))
    assert is_exact(program.mlir_module())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_is_exact_in_float32(dtype):
    fitted = classifier(SMALL | dict(depth=1), dtype=dtype)
    text = fitted.stepper.step.lower(fitted.stepper.abstract_state, fitted.batch).as_text()
    assert is_exact(text) is (dtype == "float32")


class Traced(Exception):
    pass


@pytest.mark.parametrize(
    "kind",
    [
        *("attention_distance", "cka", "hessian_eigenvalue", "loss_landscape", "ntk_spectrum"),
        *("receptive_fields", "robustness"),
    ],
)
def test_an_analysis_runs_the_model_exactly(net, monkeypatch, kind):
    """It is stopped as it traces the model for running, and not only for its shapes."""
    apply, shapes_only, eval_shape = type(net.model).apply, [], jax.eval_shape

    def spy(*arguments, **options):
        if not shapes_only:
            raise Traced(jax.config.values["jax_default_matmul_precision"])
        return apply(*arguments, **options)

    def noting(*arguments):
        shapes_only.append(True)
        result = eval_shape(*arguments)
        shapes_only.pop()
        return result

    monkeypatch.setattr(type(probing.plain_model(net)), "apply", spy)
    monkeypatch.setattr(jax, "eval_shape", noting)
    images = list(random_pixels(4, 8, 12, 3))
    is_labelled = kind in ("hessian_eigenvalue", "loss_landscape", "robustness")
    inputs = [(image, 0) for image in images] if is_labelled else images
    with pytest.raises(Traced, match="highest"):
        getattr(analysis, kind)(net, inputs)
