"""The decoders against their references, and on every backbone."""

import jax
import numpy as np
import numpy_setr
import pytest
from helpers import SMALL, SMALL_FAMILIES, assert_close, random_images, random_variables, slow_but

import vit_jax
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.shapes import abstract_variables
from vit_jax.models.heads.segmenters.model import AUXILIARY
from vit_jax.models.vit import ViT

SETR = ("setr_naive", "setr_pup", "setr_mla")
NARROW = dict(decoder_width=6, auxiliary_width=4, dtype="float32")


def all_logits(model, variables, images):
    main, sown = jax.jit(lambda *inputs: model.apply(*inputs, mutable=AUXILIARY))(variables, images)
    return [main, *jax.tree.leaves(sown)]


@pytest.mark.parametrize("decoder", SETR)
def test_setrs_heads_match_a_plain_restatement(decoder, monkeypatch):
    blocks, images = random_images(24, 1, 2, 3, 8), random_images(1, 32, 48, 3)
    monkeypatch.setattr(ViT, "feature_maps", lambda *_: list(blocks))
    model = vit_jax.create_model(f"{decoder}_vit_l16", 5, **NARROW)
    variables = random_variables(model, images)
    expected = numpy_setr.heads(decoder, variables, np.float64(blocks[:, 0]), (32, 48))
    for ours, theirs in zip(all_logits(model, variables, images), expected, strict=True):
        assert theirs.std((0, 1)).max() > 1e-3
        assert_close(ours[0], theirs)


@pytest.mark.parametrize(
    ("name", "options", "size"),
    slow_but(
        [
            *(
                (f"{decoder}_vit", SMALL | dict(depth=4, patch_size=16), (32, 96))
                for decoder in SETR
            ),
            ("setr_pup_deit", SMALL_FAMILIES["deit"] | {"depth": 1}, (9, 14)),
            ("setr_mla_hybrid", SMALL_FAMILIES["hybrid"] | {"patch_size": 2}, (17, 30)),
            ("upernet_vit", SMALL, (21, 10)),
            *(
                (f"upernet_{f}", SMALL_FAMILIES[f], (21, 30))
                for f in ("swin", "convnext", "resnet", "bit")
            ),
        ],
        0,
        1,
        2,
        6,
    ),
)
def test_every_head_gives_the_images_own_size(name, options, size):
    model = vit_jax.create_model(name, 5, **options, **NARROW)
    images = jax.ShapeDtypeStruct((2, *size, 3), np.float32)
    variables = abstract_variables(model, (32, 32, 3))
    assert set(variables) == {"params", "batch_stats"}
    main, *others = jax.eval_shape(lambda *inputs: all_logits(model, *inputs), variables, images)
    assert {(x.shape, x.dtype.name) for x in (main, *others)} == {((2, *size, 5), "float32")}
    assert len(others) == {"setr_naive": 3, "upernet": 1}.get(model.decoder, 4)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("upernet_swin_t", 59_943_398),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("upernet_swin_s", 81_261_302),
                ("upernet_swin_b", 121_281_764),
                ("upernet_swin_l", 233_763_008),
                ("SETR-Naive", pytest.approx(305.7e6, rel=0.01)),
                ("SETR-MLA", pytest.approx(310.6e6, rel=0.01)),
                ("SETR-PUP", pytest.approx(318.3e6, rel=0.01)),
            )
        ),
    ],
)
def test_parameter_counts(name, count):
    classes, side = (150, 512) if name.startswith("upernet") else (19, 768)
    variables = abstract_variables(vit_jax.create_model(name, classes), (side, side, 3))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


def test_names():
    assert find_model("SETR-PUP-ViT-B/16").name == "setr_pup_vit_b16"
    assert find_model("upernet").name == "upernet_swin_t"
    for name, message in (
        ("setr_pup_swin_t", "take upernet"),
        ("upernet_mixer_b16", "an image of any size"),
        ("upernet_swim_t", "Did you mean 'swin_t'"),
    ):
        with pytest.raises(vit_jax.UserError, match=message):
            vit_jax.create_model(name)


@pytest.mark.parity
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        # The last two stages are smaller than a window.
        (
            "SwinConfig",
            dict(embed_dim=4, depths=[2, 1, 2, 1], num_heads=[1, 2, 2, 4], window_size=5),
        ),
        ("ConvNextConfig", dict(hidden_sizes=[4, 6, 8, 10], depths=[1, 1, 1, 1])),
        pytest.param(
            "ResNetConfig",
            dict(embedding_size=4, hidden_sizes=[16, 32, 64, 128], depths=[1, 1, 1, 1]),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_upernet_matches_transformers(tmp_path, kind, settings):
    from torch_helpers import randomised, run, transformers

    stages = [f"stage{n}" for n in (1, 2, 3, 4)]
    backbone = getattr(transformers, kind)(**settings, out_features=stages)
    sizes = dict(hidden_size=6, auxiliary_channels=4)
    reference = randomised("UperNetForSemanticSegmentation", backbone_config=backbone, **sizes)
    reference.save_pretrained(tmp_path)
    auxiliary, images = [], random_images(1, 68, 168, 3)
    reference.auxiliary_head.register_forward_hook(lambda *call: auxiliary.append(call[2].numpy()))
    expected = run(reference, images).logits.numpy().transpose(0, 2, 3, 1)
    net = vit_jax.load(tmp_path)
    main, other = all_logits(net.model, net.variables, images)
    assert expected.std((1, 2)).max() > 1e-3 * np.abs(expected).max()
    assert_close(main, expected)
    assert_close(other[0], numpy_setr.resize(auxiliary[0][0].transpose(1, 2, 0), (68, 168)))
    assert (
        sum(x.size for x in jax.tree.leaves(net.variables["params"])) == reference.num_parameters()
    )
