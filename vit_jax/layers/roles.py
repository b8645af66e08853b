"""What the parts of a model are for, so that the trainer need not know the model."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from vit_jax.core.trees import modules_above


@dataclasses.dataclass(frozen=True)
class Roles:
    """Modules are given by their paths, such as "backbone".

    Attributes:
      backbones: the modules that hold a backbone. Everything outside them is the head. With none,
        the model is its own backbone, and its head is the module `head`.
      later: the stacks of blocks that run after the others, such as a decoder.
      splits: for patterns of parameters' names, the axis that `mesh.model` splits. They add to
        those of the built-in layers.
      spreads: likewise, the axis that `mesh.fsdp` splits, in place of the longest. The model must
        bring its activations to those parts, as experts do with their tokens.
      rates: for globs of parameters, a factor on their learning rate.
    """

    backbones: tuple[str, ...] = ()
    later: tuple[str, ...] = ("decoder",)
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    spreads: Mapping[str, int] = dataclasses.field(default_factory=dict)
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def among(self, names: Collection[str]) -> "Roles":
        """Finds undeclared backbones in the parameters' `names`: an `embedding` and blocks."""
        embedders = {x[1] for name in names if (x := re.match(r"(.+?)(?<!stem)/embedding/", name))}
        found = {
            module
            for module in embedders
            if any(re.match(rf"{re.escape(module)}/.*block_", name) for name in names)
        }
        outermost = sorted(module for module in found if not modules_above([module]) & found)
        return dataclasses.replace(self, backbones=self.backbones or tuple(outermost))

    def locate(self, name: str) -> tuple[str | None, str]:
        """The backbone that a parameter is in, None for the head, and its name in there."""
        for module in self.backbones or ("",):
            inner = name.removeprefix(f"{module}/")
            if (inner != name or not module) and not inner.startswith("head/"):
                return module, inner
        return None, name

    def in_head(self, name: str) -> bool:
        return self.locate(name)[0] is None
