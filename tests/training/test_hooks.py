"""What a task or a model can tell the trainer: roles, losses of layers, the step, and updates."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_close, assert_trees_close, random_net
from step_helpers import PLAIN, classifier, one_step

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.layers import Block, Roles
from vit_jax.models.vit import ViT
from vit_jax.training.fitting import fit
from vit_jax.training.task import create_task


@vit_jax.register_model("on_top")
class OnTop(vit_jax.Head):
    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Dense(8, name="neck")(self.backbone(images, train))
        return nn.Dense(self.num_classes, name="head")(x)


@vit_jax.register_model("wrapper")
class Wrapper(nn.Module):
    """The same, but it tells the trainer nothing."""

    num_classes: int
    dtype: str = "float32"

    def setup(self):
        self.tower = vit_jax.create_model("vit", 0, dtype=self.dtype, **SMALL | dict(depth=1))
        self.neck, self.head = nn.Dense(8), nn.Dense(self.num_classes)

    def __call__(self, images, train=False):
        return self.head(self.neck(self.tower(images, train)))


class CostlyBlock(Block):
    def mix_tokens(self, x, visibility, train):
        self.sow("losses", "cost", self.param("cost", nn.initializers.ones, ()) ** 2)
        return super().mix_tokens(x, visibility, train)


@vit_jax.register_model("costly_vit")
class CostlyViT(ViT):
    block = CostlyBlock


NESTED = {"backbone": {"name": "on_top_vit", **SMALL, "depth": 1}, "tower": {"name": "wrapper"}}


@pytest.mark.parametrize("scope", NESTED)
def test_rates_and_freezing_find_a_nested_backbone(scope):
    def after(**fields):
        return named_leaves(one_step(classifier(NESTED[scope], **fields))[0]["params"])

    start, plain = after(base_lr=0.0), after()
    decayed = after(layer_decay=0.5, head_lr_scale=3.0, frozen=f"{scope}/norm")
    factors = {"embedding": 0.25, "encoder/block_0/mlp/up": 0.5}
    factors = {f"{scope}/{k}/kernel": v for k, v in factors.items()}
    for name, factor in (factors | {"neck/kernel": 3, f"{scope}/norm/scale": 0}).items():
        assert np.abs(plain[name] - start[name]).max() > 1e-3
        assert_close(decayed[name] - start[name], factor * (plain[name] - start[name]))
    trained = classifier(NESTED[scope], frozen="backbone").stepper.trainable
    assert trained == ["head/bias", "head/kernel", "neck/bias", "neck/kernel"]


@pytest.mark.parametrize("scope", NESTED)
def test_init_fills_a_nested_backbone(scope, trained, colours):
    fields = dict(init=trained, dataset=colours, model={"name": NESTED[scope]["name"]})
    if scope == "tower":
        with pytest.raises(vit_jax.UserError, match="new_params='neck'"):
            create_task(vit_jax.load_config("finetune", **fields))
        fields |= {"new_params": "neck"}
    arrays = create_task(vit_jax.load_config("finetune", **fields)).pretrained()
    source = named_leaves(vit_jax.read_variables(trained)["params"])
    wanted = {f"params/{scope}/{k}": v for k, v in source.items() if not k.startswith("head/")}
    assert_trees_close({k: v for k, v in arrays.items() if f"/{scope}/" in k}, wanted, 0)


def test_a_nested_backbone_is_split_and_a_head_can_add_splits(monkeypatch):
    monkeypatch.setattr(OnTop, "roles", lambda _: Roles(("backbone",), splits={"neck/kernel": 1}))
    where = named_leaves(classifier(NESTED["backbone"], mesh=dict(model=2)).stepper.shardings)
    for name in ("backbone/encoder/block_0/mlp/up/kernel", "neck/kernel"):
        assert where[f"variables/params/{name}"].spec[1] == "model"


@pytest.mark.parametrize("loops", [{}, dict(scan=True, remat=True)])
def test_a_layers_own_loss_is_added_and_trained(loops):
    model = {"name": "costly_vit", **SMALL, **loops}
    start, _ = one_step(classifier(model, base_lr=0.0))
    after, means = one_step(classifier(model, base_lr=0.25, accum_steps=2))
    costs = [[x["cost"] for x in each["params"]["encoder"].values()] for each in (start, after)]
    assert after.keys() == {"params"}
    assert_close(means["layer_loss"], np.square(costs[0]).sum())
    assert_close(costs[1], np.multiply(costs[0], 0.5))


@vit_jax.register_task("follower")
class Follower(vit_jax.Task):
    def init(self, key):
        return {"params": {"w": jnp.float32(0)}, "teacher": {"w": jnp.float32(0)}}

    def batches(self):
        return vit_jax.training_batches([{"x": 0.0}], lambda row, _: row, batch=2, seed=0)

    def loss(self, variables, batch, key, step):
        return vit_jax.Loss(-variables["params"]["w"] * (step + 1), 1)

    def after_step(self, variables, step):
        return variables | {"teacher": {"w": variables["params"]["w"] + 100 * step}}


def test_a_loss_learns_the_step_and_a_task_acts_after_it():
    fields = PLAIN | dict(optimizer="sgd", momentum=0.0, base_lr=1.0, batch=2)
    stepper = fit(create_task(vit_jax.load_config(Follower.default_config(), **fields))).stepper
    state = stepper.create_state({})
    for _ in range(3):
        state, _ = stepper.step(state, {"x": np.zeros(2, np.float32)})
    assert (state.variables["params"]["w"], state.variables["teacher"]["w"]) == (6, 306)


@vit_jax.register_model("odd_options")
class OddOptions(ViT):
    line_scan: bool = False
    search_depth: int = 10_000


def test_a_users_options_are_kept_whatever_they_are_called(tmp_path):
    vit_jax.export(random_net("odd_options", **SMALL, line_scan=True), tmp_path / "out")
    assert vit_jax.load(tmp_path / "out").model.line_scan


def test_a_task_without_a_loss_is_told_what_to_define():
    class Idle(vit_jax.Task):
        init = batches = None

    (objective,) = Idle(Idle.default_config()).objectives().values()
    with pytest.raises(vit_jax.UserError, match="Idle must define `loss` or `objectives`"):
        objective.loss({}, {}, None)
