"""The `seq2seq` command."""

import sys
from collections.abc import Sequence

from vit_jax.commands import program

COMMANDS = program.commands("seq2seq", "translate align")
COMMANDS |= program.commands("vit_jax", "inspect train sweep compare evaluate predict embed")
COMMANDS |= program.commands("vit_jax", "export compress plan configs")


def main(argv: Sequence[str] | None = None) -> int:
    return program.run("seq2seq", "Train and use translation models and BERT.", COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())
