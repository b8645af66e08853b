"""The `seq2seq` command."""

import sys
from collections.abc import Sequence

from seq2seq.commands import align, translate
from vit_jax.commands import configs, evaluate, export, inspect, plan, predict, program, train

COMMANDS = dict(
    inspect=inspect,
    train=train,
    translate=translate,
    evaluate=evaluate,
    predict=predict,
    align=align,
    export=export,
    plan=plan,
    configs=configs,
)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run("seq2seq", "Train and use translation models and BERT.", COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())
