"""Where each task's arrays lie in a run's variables."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import unflatten_dict

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, is_within, named_leaves, whole_modules
from vit_jax.layers.roles import Roles

SHARED = "shared"


@dataclasses.dataclass(frozen=True)
class Placement:
    """`places` takes each of a task's names, such as "params/box/bias", to the run's."""

    places: Mapping[str, str]

    def take(self, variables: Variables) -> Variables:
        """The task's own variables, out of the run's."""
        leaves = named_leaves(variables)
        return unflatten_dict({own: leaves[x] for own, x in self.places.items()}, sep="/")

    def put(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays by their names in the task -> by those in the run."""
        return {self.places[name]: x for name, x in own.items()}

    def homes(self) -> dict[str, list[str]]:
        """The task's modules in each home."""
        paths = collections.defaultdict(set)
        for place in self.places.values():
            _, home, path = place.split("/", 2)
            paths[home].add(path)
        return {
            home: whole_modules(own, set().union(*paths.values())) for home, own in paths.items()
        }

    def roles(self, own: Roles) -> Roles:
        homes = self.homes()
        backbones = [f"{home}/{x}".rstrip("/") for home in homes for x in own.backbones or ("",)]
        rates = {f"{home}/{glob}": x for home in homes for glob, x in own.rates.items()}
        return dataclasses.replace(own, backbones=tuple(backbones), rates=rates)


def place(
    variables: Mapping[str, Variables],
    inputs: Mapping[str, str],
    shared: Sequence[str],
    shared_by_input: Sequence[str],
) -> dict[str, Placement]:
    """For each task, from the shapes of its `variables` and the kind of its `inputs`."""
    owners = collections.defaultdict[tuple[str, str], dict[str, Any]](dict)
    for task, tree in variables.items():
        for name, leaf in named_leaves(tree).items():
            path, home = name.partition("/")[2], task
            if is_within(path, shared):
                home = SHARED
            elif is_within(path, shared_by_input):
                home = f"{SHARED}_{inputs[task].replace(' ', '_')}"
            owners[home, name][task] = leaf.shape
    places: dict[str, dict[str, str]] = {task: {} for task in variables}
    for (home, name), shapes in owners.items():
        if len({*shapes.values()}) > 1:
            sizes = " and ".join(f"{shape} in {task}" for task, shape in shapes.items())
            raise UserError(
                f"{name} is to be shared, but has the shape {sizes}. Give those models the same "
                "sizes, or leave that part out of shared and shared_by_input."
            )
        for task in shapes:
            places[task][name] = name.replace("/", f"/{home if len(shapes) > 1 else task}/", 1)
    return {task: Placement(own) for task, own in places.items()}
