"""Make new images with a generative model."""

import argparse

from vit_jax.commands import arguments
from vit_jax.core.errors import printable
from vit_jax.tasks.common.arguments import add_option, positive

TAKES_OTHER_OPTIONS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    add_option(parser, "--count", "the number of images (default: 16)", type=positive, metavar="N")


def run(args: argparse.Namespace) -> None:
    from vit_jax.data.image.decoding import as_picture
    from vit_jax.io.files import any_path
    from vit_jax.io.publishing import check_free
    from vit_jax.tasks.common.outputs import save_picture

    check_free(out := any_path(args.out))
    net = arguments.load_source(args)
    images = net.generate(**net.accepted("generate", arguments.given(args)))
    for number, pixels in enumerate(images):
        save_picture(as_picture(pixels), out / f"{number:0{len(str(len(images) - 1))}}.png")
    print(f"Wrote {len(images):,} images to {printable(args.out)}.")
