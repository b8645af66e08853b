"""Plans. Those that compile use the real TPU compiler, which the `tpu` extra installs."""

import importlib.util
import json

import jax
import jax.numpy as jnp
import pytest
from helpers import SMALL

import vit_jax
from vit_jax.main import main
from vit_jax.runtime import hardware, meshes
from vit_jax.runtime.hardware import GENERATIONS
from vit_jax.training.fitting import fit
from vit_jax.training.planning import hlo
from vit_jax.training.planning.cards import Cards
from vit_jax.training.planning.slices import Slice
from vit_jax.training.planning.walking import Walk
from vit_jax.training.task import create_task

# .ci/run knows this reason.
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")

TINY = {f"model.{option}": value for option, value in SMALL.items()} | dict(resolution=16, batch=64)


@pytest.fixture
def no_compiler(monkeypatch):
    for kind in (Slice, Cards):
        monkeypatch.setattr(kind, "devices", lambda _: None)


def loop_cycles(report, trips):
    return sum(loop["cycles"] for loop in report["loops"] if loop["trips"] == trips)


@needs_compiler
def test_a_small_step_compiles_for_a_tpu_without_data(capsys):
    fields = TINY | {"model.depth": 3, "model.scan": True, "mesh.fsdp": 2, "accum_steps": 2}
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    assert main(["plan", "--config=pretrain:imagenet", "--target=v3-8", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["devices"], plan["fits"], plan["dtype"]) == (8, True, "bfloat16")
    assert plan["state_bytes"] < plan["peak_bytes"] < 15 * 2**30 < plan["hbm_bytes"] <= 16 * 2**30
    assert sorted(loop["trips"] for loop in plan["loops"]) == [2, 3, 3]
    assert 0 < loop_cycles(plan, 3) < loop_cycles(plan, 2) < plan["estimated_cycles"]
    assert plan["collectives"]["all-gather"]["count"] >= 2 * 3
    seconds, steps = plan["estimated_step_seconds"], -(-300 * 1_281_167 // 64)
    assert seconds == pytest.approx(plan["estimated_cycles"] / 940e6)
    assert plan["estimated_core_days"] == pytest.approx(8 * seconds * steps / 86_400)
    assert 0 < plan["estimated_utilisation"] < 1


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", ["swin_t", "convnext_t", "resnet50"])
def test_the_other_backbones_compile_for_a_tpu(name):
    plan = vit_jax.plan("pretrain:imagenet", "v3-8", batch=256, model={"name": name})
    assert plan["fits"] and 0 < plan["estimated_utilisation"] < 1


def compile_for(target, function, *shapes):
    with hardware.pretending(Slice.named(target).devices()):
        mesh = meshes.create_mesh()
    where = meshes.replicated(mesh)
    inputs = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=where) for shape in shapes)
    with jax.default_matmul_precision("default"):
        return mesh, hlo.measure(jax.jit(function).lower(*inputs).compile().as_text())


@needs_compiler
def test_nested_loops_count_by_their_trips():
    def cycles(outer, inner):
        def twice_nested(x):
            body = lambda _, x: jax.lax.fori_loop(0, inner, lambda _, y: jnp.tanh(y @ y), x)  # noqa: E731
            return jax.lax.fori_loop(5, 5 + outer, body, x)

        return compile_for("v3-8", twice_nested, (512, 512))[1].cycles

    assert cycles(6, 14) / cycles(3, 7) == pytest.approx(4, rel=0.03)


@needs_compiler
@pytest.mark.parametrize("generation", GENERATIONS)
def test_each_generations_rate_bounds_a_large_product(generation):
    mesh, cost = compile_for(f"{generation}-8", jnp.matmul, (8192, 8192), (8192, 8192))
    assert mesh.size == (4 if generation in ("v4", "v5p") else 8)
    assert 0.6 < 2 * 8192**3 / cost.cycles / GENERATIONS[generation].flops_per_cycle <= 1


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        *[("v2-8", "2x2"), ("v3-32", "4x4"), ("v3-512", "16x16"), ("v4-8", "2x2x1")],
        *[("v4-32", "2x2x4"), ("v5p-128", "4x4x4"), ("v5litepod-8", "2x4"), ("v6e-128", "8x16")],
    ],
)
def test_names_give_topologies(name, topology):
    assert Slice.named(name).topology == topology


@pytest.mark.parametrize(
    ("config", "target", "fields", "message"),
    [
        ("pretrain:imagenet", "v9-8", {}, "generations v2"),
        ("pretrain:imagenet", "h100-12", {}, "up to 8, or a multiple"),
        ("pretrain:imagenet", "rtx-1", {}, "cards v100, t4"),
        ("pretrain:imagenet", "v3-12", {}, "sizes of v3 are v3-8, v3-32"),
        ("pretrain:imagenet", "v3-8", {"batch": 47, "mesh.fsdp": 1}, "multiple of 8"),
        ("finetune", "v3-8", {"init": "google/vit-base-patch16-224"}, "downloads nothing"),
        ("finetune", "v3-8", {"model.name": "vit_b16"}, "num_classes=N --config.train_size=N"),
    ],
)
def test_mistakes_are_named(no_compiler, config, target, fields, message):
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.plan(config, target, **fields)


@pytest.mark.parametrize(
    ("target", "devices", "dtype", "unit"),
    [
        ("v4-8", 4, "bfloat16", "core"),
        ("h100-8", 8, "bfloat16", "GPU"),
        ("t4-1", 1, "float32", "GPU"),
    ],
)
def test_without_a_compiler_a_plan_is_an_estimate_that_says_so(
    no_compiler, capsys, target, devices, dtype, unit
):
    flags = [f"--config.{field}={value}" for field, value in TINY.items()]
    assert main(["plan", "--config=pretrain:imagenet", f"--target={target}", *flags]) == 0
    printed = capsys.readouterr().out
    assert f"{devices} devices" in printed and dtype in printed and f"{unit}-days" in printed
    assert "An estimate, made without the compiler" in printed
    assert ("all-reduce" in printed) == (devices > 1)


def test_a_compiler_that_fails_leaves_an_estimate(monkeypatch):
    def fail(*_):
        raise RuntimeError("No driver.")

    monkeypatch.setattr(Cards, "devices", fail)
    assert vit_jax.plan("pretrain:imagenet", "l4-1", **TINY)["method"] == "estimate"


@pytest.mark.long
def test_the_estimate_is_near_what_the_tpu_compiler_gave(no_compiler):
    fields = dict(batch=512, accum_steps=1, model=dict(dropout=0.0))
    plan = vit_jax.plan("pretrain:imagenet", "v3-8", **fields)
    assert plan["peak_bytes"] == pytest.approx(4.044 * 2**30, rel=0.25)
    assert plan["estimated_step_seconds"] == pytest.approx(160.3e6 / 940e6, rel=0.25)
    assert plan["collectives"]["all-reduce"]["bytes"] == 2 * plan["parameters"]


def test_an_estimate_that_does_not_fit_gets_overrides_that_do(no_compiler):
    fields = TINY | {"batch": 8192, "resolution": 256, "model.patch_size": 8, "accum_steps": 1}
    plan = vit_jax.plan("pretrain:imagenet", "t4-1", **fields)
    assert plan["peak_bytes"] > plan["hbm_bytes"] > plan["alternative"]["peak_bytes"]
    assert not plan["fits"] and "accum_steps" in plan["alternative"]["overrides"]


@pytest.mark.parametrize(("fuses_operands", "arrays"), [(True, 2), (False, 3)])
def test_the_walk_counts_what_is_alive_at_once(fuses_operands, arrays):
    def chain(x):
        first = x @ x
        return jnp.tanh(first) @ x + first  # `first` outlives the second product.

    jaxpr = jax.make_jaxpr(chain)(jnp.ones((8, 8))).jaxpr
    totals = Walk(lambda array: array.size, fuses_operands).totals(jaxpr)
    assert (totals.peak, totals.macs) == (arrays * 64, 2 * 8**3)


@pytest.mark.parametrize(
    "model",
    [
        SMALL | dict(depth=6, dropout=0.0),
        *(
            pytest.param({"name": n}, marks=pytest.mark.slow)
            for n in ("swin_t", "convnext_t", "resnet50")
        ),
    ],
)
def test_the_step_lowers_for_a_tpu(monkeypatch, model):
    """This needs no compiler, and shows only that a TPU has a rule for every operation."""
    monkeypatch.setattr(hardware, "platform", lambda: "tpu")
    fields = dict(
        model=model, resolution=224 if "name" in model else 16, batch=64, dtype="bfloat16"
    )
    config = vit_jax.load_config("pretrain:imagenet", **fields)
    result = fit(create_task(config, planning=True))
    traced = result.stepper.step.trace(result.stepper.abstract_state, result.batch)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "xbf16>" in text and ("name" in model or "optimization_barrier" in text)


def test_training_checks_what_a_pod_recipe_states(colours, tmp_path):
    flags = "--config.train_size=24 --config.num_classes=3"
    with pytest.raises(vit_jax.UserError, match=f"1281167 and num_classes = 1000.*{flags}"):
        vit_jax.train("pretrain:imagenet", tmp_path, dataset=colours)


def fitted(config, target, **fields):
    config = vit_jax.load_config(config, **fields)
    with hardware.pretending(Slice.named(target).imagined()):
        return fit(create_task(config, planning=True))


def test_a_bucketed_task_plans_its_largest_bucket():
    small = dict(name="transformer_small", encoder_depth=1, decoder_depth=1)
    result = fitted("translate:wmt14_base", "v3-8", model=small, accum_steps=1)
    assert {x.shape for x in result.batch.values()} == {(896, 128)}
    embeddings = result.stepper.abstract_state.variables["params"]["embedding"]
    assert embeddings["shared"]["embedding"].shape == (37_000, 128)


def test_the_plans_step_is_the_trainers(colours):
    """Lowered for the same devices, the step from the stated sizes equals that from the data."""

    def lowered(planning):
        fields = TINY | dict(dataset=colours, num_classes=3, train_size=24, accum_steps=2)
        config = vit_jax.load_config("pretrain:imagenet", **fields)
        result = fit(task := create_task(config, planning=planning))
        batch = task.batches()[0] if hasattr(task, "train") else result.batch
        return result.stepper.step.lower(result.stepper.abstract_state, batch).as_text()

    assert lowered(planning=True) == lowered(planning=False)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("field", ["model.depth", "accum_steps"])
def test_doubling_a_loop_doubles_its_cycles(field):
    def cycles(trips):
        rows = {"batch": 64 * trips} if field == "accum_steps" else {"model.scan": True}
        plan = vit_jax.plan("pretrain:imagenet", "v5e-8", **TINY | rows | {field: trips})
        return loop_cycles(plan, trips)

    assert cycles(8) / cycles(4) == pytest.approx(2, rel=0.05)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"batch": 8192, "resolution": 256, "model.patch_size": 8}, "accum_steps"),
        ({"model.width": 8192, "model.mlp_dim": 65536, "model.depth": 1}, "mesh.fsdp"),
        ({"batch": 8, "resolution": 320, "model.depth": 32, "model.heads": 4}, "model.remat"),
    ],
)
def test_a_job_that_does_not_fit_gets_overrides_that_do(fields, remedy):
    fixed = {"accum_steps": 1, "mesh.fsdp": 1, "model.remat": False}
    plan = vit_jax.plan("pretrain:imagenet", "v2-8", **TINY | fixed | fields)
    assert not plan["fits"]
    assert plan["peak_bytes"] > plan["hbm_bytes"] > plan["alternative"]["peak_bytes"]
    assert remedy in plan["alternative"]["overrides"]


@pytest.mark.parametrize("scan", [False, True])
def test_the_estimate_counts_the_sums_over_the_model_axis(scan):
    """A block sums two outputs going forward, and the inputs of four kernels going back."""
    model = dict(name="vit_s16", depth=3, pool="average", scan=scan)
    fields = dict(model=model, batch=8, accum_steps=1, mesh=dict(fsdp=1, model=2))
    found = vit_jax.plan("pretrain:imagenet", "a100-2", **fields)["collectives"]
    assert found == {"all-reduce": dict(count=18, bytes=18 * 8 * 196 * 384 * 2)}
