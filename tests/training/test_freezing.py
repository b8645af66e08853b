import flax.linen as nn
import pytest
from helpers import assert_close, assert_trees_close, random_images, random_variables

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.layers.roles import Roles
from vit_jax.training.optim.freezing import Frozen, trainable_names


class Unit(nn.Module):
    """Its norm has no parameters, and gets its mode in the call."""

    @nn.compact
    def __call__(self, x, train):
        norm = nn.BatchNorm(use_bias=False, use_scale=False, name="norm")
        return norm(nn.Dense(4, name="dense")(x), not train)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.remat(Unit, static_argnums=2)(name="body")(x, train)
        return x, nn.BatchNorm(not train, name="head")(x)


def frozen(variables, patterns, all_statistics=False):
    names = named_leaves(variables["params"])
    return Frozen(names, trainable_names(names, patterns, Roles()), all_statistics)


def test_a_frozen_module_computes_as_in_evaluation_and_keeps_its_statistics():
    x = random_images(5, 3)
    variables = random_variables(Net(), x)
    before, evaluated = variables["batch_stats"], Net().apply(variables, x)
    with frozen(variables, ["backbone"]).using_stored_statistics():
        (features, _), updated = Net().apply(variables, x, train=True, mutable="batch_stats")
    assert_close(features, evaluated[0])
    assert_trees_close(updated["batch_stats"]["body"], before["body"], 0)
    assert (updated["batch_stats"]["head"]["mean"] != before["head"]["mean"]).all()

    with frozen(variables, [], all_statistics=True).using_stored_statistics():
        assert_close(Net().apply(variables, x, train=True)[1], evaluated[1])


def test_any_update_to_a_frozen_module_is_undone():
    before = dict(params=dict(a=dict(w=0), b=dict(w=0)), counts=dict(a=dict(n=1), b=dict(n=1), n=1))
    updated = dict(counts=dict(a=dict(n=2), b=dict(n=2), n=2))
    kept = frozen(before, ["a"]).undo_updates(before, updated)
    assert kept == dict(counts=dict(a=dict(n=1), b=dict(n=2), n=2))


def test_backbone_is_all_but_the_head_unless_a_module_has_that_name():
    assert trainable_names(["a/w", "header/w", "head/w"], ["backbone"], Roles()) == ["head/w"]
    assert trainable_names(["backbone/w", "neck/w", "head/w"], ["backbone"], Roles()) == [
        "head/w",
        "neck/w",
    ]
    with pytest.raises(vit_jax.UserError, match="leaves no parameter"):
        trainable_names(["a/w"], ["backbone"], Roles())
