"""Restoring and generating images. Each score has a plain baseline.

python benchmarks/synthesis.py ipt SET5      # It holds T91/ and Set5/.
python benchmarks/synthesis.py ttsr SET5
python benchmarks/synthesis.py sttn DAVIS
python benchmarks/synthesis.py pixels FASHION_MNIST
python benchmarks/synthesis.py vqgan FASHION_MNIST
python benchmarks/synthesis.py prior FASHION_MNIST
python benchmarks/synthesis.py text FASHION_MNIST
python benchmarks/synthesis.py transgan FASHION_MNIST
python benchmarks/synthesis.py sampling      # Against transformers; needs the parity extra.

With one --keep folder, they share their VQ-GAN and the classifier that judges them.
"""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from figures import Figure, at_least, run_named, timed_training

import vit_jax
from vit_jax.data.image.decoding import as_picture
from vit_jax.data.restoration import tiles
from vit_jax.data.restoration.damage import as_bytes, bicubic
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.tasks.common.likeness import compare
from vit_jax.tasks.common.pictures import as_sheet
from vit_jax.tasks.generation.frechet import frechet_distance

CLASSES = (
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)
BICUBIC = {2: 33.67, 3: 30.40, 4: 28.43}  # The papers' on Set5.


def trained(recipe: str, workdir: Path, data: Path, **fields: Any) -> tuple[Any, Any, Figure]:
    result, duration = timed_training(
        "vit_jax", recipe, workdir, 30, dataset=data, eval_split="holdout", **fields
    )
    return vit_jax.load(workdir), result, duration


def set5(data: Path) -> list[np.ndarray]:
    """With sides that 2 and 4 divide."""
    photos = (
        tiles.pixels_of(x, vit_jax.Preprocessing()) for x in sorted((data / "Set5").glob("*.png"))
    )
    return [x[: len(x) // 4 * 4, : x.shape[1] // 4 * 4] for x in photos]


def ipt(scratch: Path, data: Path) -> Iterator[Figure]:
    photos = [tiles.pixels_of(x, vit_jax.Preprocessing()) for x in (data / "Set5").glob("*.png")]
    for scale, published in BICUBIC.items():
        each = []
        for photo in photos:
            size = np.array(photo.shape[:2]) // scale
            good = tiles.cut(photo, (0, 0), scale * size)
            each.append(
                compare(good, bicubic(bicubic(good, size), good.shape), luma=True, border=scale)[
                    "psnr"
                ]
            )
        yield Figure(
            f"bicubic x{scale}, dB",
            f"{np.mean(each):.2f}",
            f"{published:.2f}",
            bool(abs(np.mean(each) - published) < 0.006),
        )
    net, _, duration = trained("restore:super_resolution", scratch / "ipt", data / "T91", scale=2)
    scores = net.evaluate(data / "Set5")
    yield from (at_least("IPT x2, dB", scores["psnr"], 35.5), duration)
    yield Figure("SSIM", "{ssim:.4f}; bicubic {bicubic_ssim:.4f}".format(**scores))


def ttsr(scratch: Path, data: Path) -> Iterator[Figure]:
    """A related reference is the same photo, turned, moved and zoomed."""
    net, _, duration = trained("restore:reference", scratch / "ttsr", data / "T91")
    photos, rng = set5(data), np.random.default_rng(0)
    views = [tiles.another_view(x, np.array(x.shape[:2]) / 2, x.shape[:2], rng) for x in photos]
    small = [bicubic(x, (len(x) // 4, x.shape[1] // 4)) for x in photos]

    def psnr(outputs: Any) -> float:
        return float(
            np.mean(
                [
                    compare(x, np.asarray(y), luma=True)["psnr"]
                    for x, y in zip(photos, outputs, strict=True)
                ]
            )
        )

    unrelated = psnr(map(net.restore, small, views[1:] + views[:1]))
    yield from (
        at_least("related, dB", psnr(map(net.restore, small, views)), unrelated + 0.3),
        duration,
    )
    yield Figure("  unrelated", f"{unrelated:.3f}")
    yield Figure("  no reference", f"{psnr(map(net.restore, small)):.3f}")
    yield Figure(
        "  bicubic", f"{psnr(bicubic(x, (4 * len(x), 4 * x.shape[1])) for x in small):.3f}"
    )


def sttn(scratch: Path, data: Path) -> Iterator[Figure]:
    _, scores, duration = trained("restore:inpaint_video", scratch / "sttn", data)
    plain = scores["eval/border_fill_psnr"]
    yield from (at_least("in the hole, dB", scores["eval/hole_psnr"], plain + 2), duration)
    yield Figure("  from its border", f"{plain:.3f}")


class Fashion:
    """The data with its classes' names, and a classifier of it."""

    def __init__(self, scratch: Path, data: Path) -> None:
        self.scratch, self.folder = scratch, scratch / "fashion"
        shutil.copytree(data, self.folder, dirs_exist_ok=True)
        (self.folder / "classes.txt").write_text("\n".join(CLASSES))
        splits: Any = open_dataset(self.folder).splits
        self.train, self.test, self.labels = (
            splits["train"].images,
            splits["test"].images,
            splits["test"].labels,
        )
        if not (judge := scratch / "judge").exists():
            timed_training(
                "vit_jax", "pretrain:fashion_mnist", judge, 30, dataset=self.folder, epochs=3
            )
        self.judge = vit_jax.load(judge)

    def classes(self, images: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [self.judge(self.judge.preprocess.normalize(x)).argmax(1) for x in np.split(images, 10)]
        )

    def distance(self, images: np.ndarray) -> float:
        return frechet_distance(self.judge.embed(images), self.judge.embed(self.test))

    def nearest(self, images: np.ndarray) -> np.ndarray:
        """The root mean square difference of each from the most alike training image."""
        own, known = (np.float32(x).reshape(len(x), -1) for x in (images, self.train))
        squares = (np.square(known).sum(1) - 2 * own @ known.T).min(1) + np.square(own).sum(1)
        return np.sqrt(squares.clip(0) / own.shape[1])

    def show(self, name: str, images: np.ndarray) -> None:
        as_picture(as_sheet(images, 10)).save(self.scratch / f"{name}.png")


def pixels(scratch: Path, data: Path) -> Iterator[Figure]:
    net, _, duration = trained("generate:pixels", scratch / "pixels", data)
    bits = net.evaluate(data, split="test")["bits_per_dim"]
    yield from (Figure("bits a dimension", f"{bits:.3f}", "under 3.6", bits < 3.6), duration)
    splits: Any = open_dataset(data).splits
    train, test = (splits[x].images.reshape(-1, 28 * 28) for x in ("train", "test"))
    counts = np.stack([np.bincount(x, minlength=256) for x in train.T]) + 0.5
    alone = -np.log2(counts / counts.sum(1, keepdims=True))[np.arange(len(counts)), test].mean()
    yield Figure("  each pixel by its own histogram", f"{alone:.3f}")
    as_picture(as_sheet(net.generate(30), 10)).save(scratch / "pixels.png")


def vqgan(scratch: Path, data: Path) -> Iterator[Figure]:
    fashion = Fashion(scratch, data)
    net, _, duration = trained("generate:vqgan", scratch / "vqgan", fashion.folder)
    scores = net.evaluate(fashion.folder, split="test")
    yield from (at_least("codes in use", scores["codes_used"], 0.5), duration)
    rebuilt = net.imitations(fashion.test, ())
    before, after = (np.mean(fashion.classes(x) == fashion.labels) for x in (fashion.test, rebuilt))
    yield at_least("accuracy on reconstructions", after, 0.9 * before)
    yield from (
        Figure("  on the originals", f"{before:.3f}"),
        Figure("PSNR", f"{scores['psnr']:.2f}"),
    )
    fashion.show("vqgan", np.concatenate([fashion.test[:10], rebuilt[:10]]))


def _on_request(name: str, option: str, scratch: Path, data: Path) -> Iterator[Figure]:
    fashion = Fashion(scratch, data)
    if not (scratch / "vqgan").exists():
        trained("generate:vqgan", scratch / "vqgan", fashion.folder)
    net, _, duration = trained(
        f"generate:{name}", scratch / name, fashion.folder, init=scratch / "vqgan"
    )
    each = [net.generate(96, seed=n, **{option: x}) for n, x in enumerate(CLASSES)]
    images = np.stack(each, 1).reshape(-1, 28, 28, 1)
    agrees = np.mean(fashion.classes(images) == np.arange(len(images)) % 10)
    yield from (at_least("the classifier agrees", agrees, 0.75), duration)
    # A copy would be as near to a training image as that one's reconstruction is.
    tokenizer = vit_jax.load(scratch / "vqgan")
    own, copies, new = (
        np.median(fashion.nearest(x))
        for x in (
            images,
            *(tokenizer.imitations(x[:960], ()) for x in (fashion.train, fashion.test)),
        )
    )
    yield Figure(
        "from the nearest training image",
        f"{own:.1f}",
        f"above {(copies + new) / 2:.1f}",
        own > (copies + new) / 2,
    )
    yield Figure("  rebuilt training, test images", f"{copies:.1f}, {new:.1f}")
    fashion.show(name, images[:40])


def prior(scratch: Path, data: Path) -> Iterator[Figure]:
    return _on_request("prior", "label", scratch, data)


def text(scratch: Path, data: Path) -> Iterator[Figure]:
    return _on_request("text_to_image", "text", scratch, data)


def transgan(scratch: Path, data: Path) -> Iterator[Figure]:
    fashion = Fashion(scratch, data)
    net, _, duration = trained("generate:transgan", scratch / "transgan", fashion.folder)
    images, flat = net.generate(5000), fashion.train.reshape(len(fashion.train), -1)
    drawn = np.random.default_rng(0).multivariate_normal(flat.mean(0), np.cov(flat.T), len(images))
    ours, gaussian = (fashion.distance(x) for x in (images, as_bytes(drawn).reshape(images.shape)))
    yield from (
        Figure("Fréchet distance", f"{ours:.2f}", f"under {gaussian / 4:.2f}", ours < gaussian / 4),
        duration,
    )
    yield Figure("  a Gaussian of the pixels", f"{gaussian:.2f}")
    yield Figure("  training images", f"{fashion.distance(fashion.train[:5000]):.2f}")
    yield at_least(
        "the rarest class's share",
        np.bincount(fashion.classes(images), minlength=10).min() / len(images),
        0.01,
    )
    fashion.show("transgan", images[:40])


def sampling(scratch: Path) -> Iterator[Figure]:
    """256 codes of 1,024. Ours also decodes them into images, with a tiny VQ-GAN."""
    import torch
    import transformers

    def seconds(run: Callable[[], Any]) -> float:
        run()
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    for width, depth, batch in ((256, 4, 1), (256, 4, 16), (768, 6, 4)):
        sizes: Any = dict(width=width, depth=depth, heads=width // 64, mlp_dim=4 * width, groups=1)
        tiny: Any = dict(widths=(4, 4), stage_depth=1, latent_width=4, code_width=4)
        model: Any = vit_jax.create_model("prior", 0, dtype="float32", **sizes, **tiny)
        variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
        inputs = variables, jax.random.split(jax.random.key(0), batch), model.no_condition(batch)
        draw = jax.jit(model.draw, static_argnums=3)
        ours = seconds(lambda draw=draw, x=inputs: draw(*x, (32, 32, 3)).block_until_ready())  # type: ignore[misc]
        peer = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(
                vocab_size=1024,
                n_embd=width,
                n_layer=depth,
                n_head=width // 64,
                bos_token_id=0,
                eos_token_id=None,
            )
        ).eval()
        how = dict(
            inputs=torch.zeros((batch, 1), dtype=torch.long),
            do_sample=True,
            top_k=0,
            max_new_tokens=256,
        )
        theirs = seconds(lambda peer=peer, how=how: peer.generate(**how))  # type: ignore[misc]
        name = f"width {width}, {depth} blocks, batch {batch}"
        yield Figure(name, f"{theirs / ours:.2f}x ({ours:.2f} s)", "1x", ours <= theirs)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, ipt, ttsr, sttn, pixels, vqgan, prior, text, transgan, sampling))
