"""Making images: the masks, the cache, the losses of the GANs, and `generate`."""

import base64
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from contract import SHORT, assert_same_variables
from PIL import Image
from synthesis_helpers import VQGAN, save, smooth_photo, tiny_net

import vit_jax
from vit_jax import UserError
from vit_jax.core.trees import named_leaves
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.layers.convolution import Conv
from vit_jax.layers.sampling import OPEN, sample
from vit_jax.main import main
from vit_jax.models.generators.codes import may_see
from vit_jax.tasks.common.adversarial import hinge_loss, wasserstein_terms
from vit_jax.tasks.common.predictor import Predictor
from vit_jax.tasks.generation.diff_augment import diff_augment
from vit_jax.tasks.generation.frechet import frechet_distance
from vit_jax.training.config import derive_schedule
from vit_jax.training.task import create_task

RNG = np.random.default_rng
SMALL = vit_jax.Preprocessing((2, 3))


@pytest.fixture(scope="module")
def pixels():
    return tiny_net("image_transformer", SMALL, ("cat", "dog"))


@pytest.fixture(scope="module")
def reader():
    words = base64.b64encode(Vocabulary.train([["a cat", "a dog"]], 30).model).decode()
    return tiny_net(
        "text_to_image_vqgan", extras={"vocabulary": words}, masks="sparse", sandwich=True, depth=3
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for n in range(10):
        save(root / f"{n}.png", smooth_photo(8, 8, n))
    return root


@pytest.mark.parametrize("name", ["pixels", "reader"])
def test_cached_logits_are_the_uncached_ones(name, request):
    net = request.getfixturevalue(name)
    model, shape = net.model, net.preprocess.shape
    condition = net.conditions([0, 1] if net.labels else ["a cat", None])
    before = RNG(0).integers(8, size=(2, model.prefix(condition).shape[1] + model.length(shape)))

    def logits(variables, tokens, slot=None):
        return model.apply(
            variables, tokens, condition, shape, slot, method="logits", mutable="cache"
        )

    def step(cache, slot):
        return logits(net.variables | cache, jnp.asarray(before)[:, slot, None], slot)[::-1]

    cached = jax.jit(lambda: jax.lax.scan(step, step({}, 0)[0], np.arange(before.shape[1])))()[1]
    whole, length = jax.jit(logits)(net.variables, before)[0], model.length(shape)
    np.testing.assert_allclose(
        cached[-length:, :, 0].swapaxes(0, 1), whole[:, -length:, : cached.shape[-1]], atol=1e-5
    )


def test_the_chances_of_all_values_of_a_pixel_sum_to_one():
    net = tiny_net("image_transformer", vit_jax.Preprocessing((1, 2), 1))
    every = np.stack([np.full(256, 7), np.arange(256)], 1).astype(np.uint8).reshape(256, 1, 2, 1)
    losses = jax.jit(
        lambda x: net.model.apply(net.variables, x, np.zeros(256, int), method="losses")
    )(images := net.preprocess.normalize(every))
    assert np.exp(-losses[:, 1]).sum() == pytest.approx(1, rel=1e-4) and np.ptp(losses[:, 0]) < 1e-5
    np.testing.assert_allclose(net(images), losses.sum(1) / (2 * np.log(2)), rtol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "cells"),
    [
        ("full", lambda y, x: True),
        ("row", lambda y, x: y == 8 or (y == 7 and x >= 7)),
        ("column", lambda y, x: x == 7),
        ("window", lambda y, x: y >= 3 and 2 <= x <= 12),
    ],
)
def test_dalles_masks(pattern, cells):
    """Of the code in row 8 and column 7 of 14x14, after three other tokens."""
    (seen,) = np.asarray(may_see(pattern, np.array([3 + 8 * 14 + 7]), 3, 14, 14))
    wanted = [(y, x) <= (8, 7) and cells(y, x) for y, x in np.ndindex(14, 14)]
    assert seen.tolist() == [True] * 3 + wanted[:-1]


@pytest.mark.parametrize(
    ("how", "odds"),
    [({}, [1, 2, 0, 5]), ({"temperature": 0.5}, [1, 4, 0, 25]), ({"top_k": 2}, [0, 2, 0, 5])],
)
def test_tokens_are_drawn_by_their_chances(how, odds):
    def step(cache, before, index):
        return jnp.tile(jnp.log(np.array([1.0, 2, 0, 5])), (4000, 1)), cache

    keys, given = (
        jax.random.split(jax.random.key(0), 4000),
        jnp.tile(np.array([2, OPEN]), (4000, 1)),
    )
    drawn = sample(step, given[:, 0], given, keys, **how)
    assert (drawn[:, 0] == 2).all()
    np.testing.assert_allclose(
        np.bincount(drawn[:, 1]) / 4000, np.divide(odds, sum(odds)), atol=0.02
    )


@pytest.mark.slow
def test_an_image_depends_on_its_seed_its_number_and_its_label(pixels):
    images = pixels.generate(3, label="cat")
    assert (images.shape, images.dtype) == ((3, 2, 3, 3), np.uint8)
    np.testing.assert_array_equal(pixels.generate(2, label="cat"), images[:2])
    assert (images[0] != images[1]).any()
    assert (pixels.generate(3, label="dog") != images).any() and (
        pixels.generate(3, label="cat", seed=1) != images
    ).any()
    with pytest.raises(UserError, match="cat"):
        pixels.generate(label="cot")


@pytest.mark.slow
def test_reranking_keeps_the_candidate_most_like_the_text(reader):
    class Brightness(Predictor):
        def embed(self, images):
            return np.stack([images.mean((1, 2, 3)), np.full(len(images), 255)], 1)

        def embed_texts(self, text):
            return np.array([[1.0, 0]])

    every = reader.generate(6, text="a dog").reshape(2, 3, 8, 8, 3)
    best = reader.generate(2, text="a dog", rerank=Brightness(None, {}, None), candidates=3)
    np.testing.assert_array_equal(best, [max(own, key=np.mean) for own in every])
    with pytest.raises(UserError, match="such as CLIP"):
        reader.generate(text="a dog", rerank=reader)


def test_the_command_writes_images_and_overwrites_none(pixels, tmp_path, capsys):
    vit_jax.export(pixels, source := tmp_path / "model")
    words = [
        "generate",
        str(source),
        f"--out={tmp_path}/new",
        "--count=2",
        "--label=dog",
        "--seed=3",
    ]
    assert main(words) == 0
    np.testing.assert_array_equal(
        Image.open(tmp_path / "new/1.png"), pixels.generate(2, label="dog", seed=3)[1]
    )
    assert main(words) == 2 and "Nothing is overwritten" in capsys.readouterr().err
    assert main([*words[:2], f"--out={tmp_path}/other", "--text=a dog"]) == 2


def test_the_frechet_distance_is_its_formula():
    first, second = (
        RNG(0).normal(size=(40, 5)),
        RNG(1).normal(1, 2, size=(30, 5)) @ RNG(2).normal(size=(5, 5)),
    )
    a, b = np.cov(first.T), np.cov(second.T)
    wanted = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(first, second) == pytest.approx(wanted)
    assert frechet_distance(first[:3], first[:3]) == pytest.approx(0, abs=1e-9)


def test_the_critics_losses():
    assert hinge_loss(np.array([[2.0, 0.5]]), np.array([[-3.0, 1.0]])) == pytest.approx(
        (0.25 + 1) / 2
    )
    terms = wasserstein_terms(np.array([2.0]), np.array([0.5]), np.array([[3.0, 4.0]]))
    assert [x[0] for x in terms.values()] == pytest.approx([-1.5, 10 * 16 + 0.001 * 4])


def test_a_spectral_convolution_has_a_norm_of_one():
    kernel = RNG(0).normal(size=(1, 1, 12, 6)).astype(np.float32)
    matrix = Conv(6, 1, spectral=True).apply(
        {"params": {"kernel": kernel}}, np.eye(12).reshape(1, 3, 4, 12)
    )
    assert np.linalg.norm(matrix.reshape(12, 6), 2) == pytest.approx(1, rel=0.02)


def test_diff_augment_blanks_a_part_and_lets_gradients_through():
    images = RNG(0).uniform(-1, 1, (4, 16, 16, 3)).astype(np.float32)
    changed, back = jax.vjp(jax.jit(lambda x: diff_augment(x, jax.random.key(0))), images)
    blank = (changed == 0).mean((1, 2, 3))
    assert (blank >= 1 / 16).all() and (blank < 0.5).all() and (back(changed)[0] != 0).all()


def test_a_prior_needs_a_vqgan(photos):
    with pytest.raises(UserError, match="generate:vqgan"):
        create_task(vit_jax.load_config("generate:prior", dataset=photos))


@pytest.mark.slow
def test_vqgans_critic_pulls_as_hard_as_the_pixels(photos):
    task = create_task(
        vit_jax.load_config(
            "generate:vqgan",
            dataset=photos,
            resolution=8,
            model=VQGAN,
            adversarial=0.8,
            critic_from=0.0,
            dtype="float32",
        )
    )
    derive_schedule(task.config)
    variables, key = jax.jit(task.init)(key := jax.random.key(0)), key

    def pull(term):
        grads = jax.jit(
            jax.grad(lambda x: task.own_loss(x, task.batches()[0], key, 0).metrics[term].total)
        )(variables)
        return np.linalg.norm(grads["params"]["decoder"]["last"]["kernel"].ravel())

    assert pull("adversarial_loss") == pytest.approx(0.8 * pull("pixel_loss"), rel=0.02)


@pytest.mark.slow
def test_a_gan_takes_its_turns_and_resumes_without_its_perceptual_source(photos, tmp_path):
    backbone = dict(name="vit", width=8, depth=1, heads=2, mlp_dim=8, patch_size=4)
    vit_jax.train(
        "selfsupervised:mae",
        eyes := tmp_path / "eyes",
        dataset=photos,
        resolution=8,
        model=backbone,
        batch=4,
        **SHORT,
    )
    fields = SHORT | dict(
        dataset=photos,
        resolution=8,
        model=VQGAN,
        batch=4,
        perceptual=eyes,
        total_steps=4,
        keep_checkpoints=4,
    )
    fields |= dict(critic_from=0.5, critic_steps=2, accum_steps=2, decay_type="constant")
    vit_jax.train("generate:vqgan", run := tmp_path / "run", **fields)
    assert vit_jax.evaluate(run, photos, features=eyes)["frechet_distance"] > 0
    steps = [named_leaves(vit_jax.read_variables(run / f"checkpoints/{n}")) for n in "1234"]
    moved = [
        {k.split("/")[1] for k in a if (a[k] != b[k]).any()} for a, b in itertools.pairwise(steps)
    ]
    assert moved == [set(), {"critic", "encoder", "decoder", "codebook"}, {"critic"}]
    shutil.copytree(run, again := tmp_path / "again")
    for gone in (eyes, again / "checkpoints/3", again / "checkpoints/4"):
        shutil.rmtree(gone)
    vit_jax.train("generate:vqgan", again, **fields)
    assert_same_variables(run, again)
