"""Parameters and multiply-adds against the published ones, and the manual's table against both."""

import re

import pytest
from helpers import ROOT

import vit_jax
from vit_jax.models.common.model import Model
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.shapes import measure

# The exact count of the reference code, and the published multiply-adds in billions.
PUBLISHED = {
    "vit_ti16": (5_717_416, 1.3),
    "vit_s16": (22_050_664, 4.6),
    "vit_b16": (86_567_656, 17.6),
    "vit_b32": (88_224_232, None),
    "vit_l16": (304_326_632, None),
    "vit_l32": (306_535_400, None),
    "vit_h14": (632_045_800, None),
    "vit_bigg14": (1_844_440_680, None),
    "deit_ti16": (5_717_416, 1.3),
    "deit_s16": (22_050_664, 4.6),
    "deit_b16": (86_567_656, 17.6),
    "deit_ti16_distilled": (5_910_800, 1.3),
    "deit_s16_distilled": (22_436_432, 4.6),
    "deit_b16_distilled": (87_338_192, 17.6),
    "r_vit_ti16": (6_337_704, None),
    "r26_vit_s32": (36_431_912, None),
    "r50_vit_b16": (98_659_112, None),
    "r50_vit_l32": (328_994_856, None),
    "swin_t": (28_288_354, 4.5),
    "swin_s": (49_606_258, 8.7),
    "swin_b": (87_768_224, 15.4),
    "swin_l": (196_532_476, 34.5),
    "convnext_t": (28_589_128, 4.5),
    "convnext_s": (50_223_688, 8.7),
    "convnext_b": (88_591_464, 15.4),
    "convnext_l": (197_767_336, 34.4),
    "convnext_xl": (350_196_968, 60.9),
    "resnet50": (25_557_032, 4.1),
    "resnet101": (44_549_160, 7.8),
    "resnet152": (60_192_808, 11.5),
    "bit_r50x1": (25_549_352, None),
    "bit_r101x3": (387_934_888, None),
    "bit_r152x4": (936_533_224, None),
    "mixer_b16": (59_880_472, None),
    "mixer_l16": (208_196_168, None),
    "efficientnet_b0": (5_288_548, 0.39),
    "efficientnet_b7": (66_347_960, 37.0),
    "efficientnet_l2": (480_309_308, 479),
    "regnety_4gf": (20_646_656, 4.0),
    "regnety_8gf": (39_180_068, 8.0),
    "regnety_16gf": (83_590_140, 16.0),
    "resnext101_32x4d": (44_177_704, 8.0),
    "resnext101_64x4d": (83_455_272, 15.5),
    "botnet50": (20_852_008, None),
    "t2t_vit_14": (21_465_806, 4.8),
    "pvt_s": (24_485_864, 3.8),
    "tnt_s": (23_768_584, 5.2),
    "cpvt_s": (22_050_664 - 197 * 384 + 10 * 384, 4.6),  # DeiT-S, with a filter for its table.
    "twins_svt_s": (24_060_776, 2.9),
    "shuffle_t": (28_532_482, 4.6),
    "cmt_s": (26_256_160, 4.0),
    "cmt_b": (45_715_076, 9.3),
    "ceit_t": (6_356_904, None),
    "ceit_s": (24_204_840, None),
    "volo_d1": (26_632_040, 6.8),
    "coatnet_0": (25_036_820, 4.58),
}
RESOLUTIONS = dict(efficientnet_b7=600, efficientnet_l2=800, cmt_b=256)
QUICK = "vit_b16 deit_s16_distilled r26_vit_s32 swin_t resnet50 efficientnet_b0 pvt_s"


def size_of(name, classes=1000, **options):
    side = RESOLUTIONS.get(name, 224)
    return measure(vit_jax.create_model(name, classes, **options), (side, side, 3))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK.split() else pytest.mark.slow) for n in PUBLISHED],
)
def test_published_sizes(name):
    (params, billions), size = PUBLISHED[name], size_of(name)
    assert size.params == params
    assert billions is None or size.macs / 1e9 == pytest.approx(billions, rel=0.03, abs=0.05)


@pytest.mark.slow
def test_the_largest_vmoe_has_its_papers_size():
    assert size_of("vmoe_15b", 18_291).params == pytest.approx(14.7e9, rel=0.005)


def manuals_rows():
    """The model that each row of the table measures, its parameters and its multiply-adds."""
    manual = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    return re.findall(r"(?m)^\|.*\| `(\w+)` \| ([\d,]+) \| ([\d.]+)G \|", manual)


def test_the_manuals_table_has_every_family():
    shown = {find_model(name).kind for name, *_ in manuals_rows()}
    kinds = {find_model(name).kind for name in vit_jax.list_models()}
    # Other tests register models of their own.
    kinds = {kind for kind in kinds if kind.__module__.startswith("vit_jax.")} - {Model}
    assert shown == {kind for kind in kinds if kind.gives == "classes"}  # Others have their pages.


@pytest.mark.slow
def test_the_manuals_table_is_current():
    for name, params, billions in manuals_rows():
        size = measure(vit_jax.create_model(name))
        assert (params, billions) == (f"{size.params:,}", f"{size.macs / 1e9:.1f}"), name
