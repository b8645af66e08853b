"""The `vit-jax` command. `python -m vit_jax.main --config=... --workdir=...` trains too."""

import sys
from collections.abc import Sequence

from vit_jax.commands import program

COMMANDS = program.commands("vit_jax", "inspect train sweep compare evaluate predict embed search")
COMMANDS |= program.commands(
    "vit_jax", "generate plan doctor export compress soup analyze models configs"
)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(
        "vit-jax", "Pretrain, fine-tune and use Vision Transformers.", COMMANDS, argv
    )


if __name__ == "__main__":
    sys.exit(main())
