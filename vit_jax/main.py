"""The `vit-jax` command. `python -m vit_jax.main --config=... --workdir=...` trains too."""

import sys
from collections.abc import Sequence

from vit_jax.commands import (
    analyze,
    configs,
    doctor,
    evaluate,
    export,
    inspect,
    models,
    plan,
    predict,
    program,
    soup,
    train,
)

COMMANDS = dict(
    inspect=inspect,
    train=train,
    evaluate=evaluate,
    predict=predict,
    plan=plan,
    doctor=doctor,
    export=export,
    soup=soup,
    analyze=analyze,
    models=models,
    configs=configs,
)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(
        "vit-jax", "Pretrain, fine-tune and use Vision Transformers.", COMMANDS, argv
    )


if __name__ == "__main__":
    sys.exit(main())
