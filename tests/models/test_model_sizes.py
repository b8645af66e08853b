"""Parameters and multiply-adds against the published ones, and the manual's table against both."""

import pytest
from helpers import ROOT, run_python

import vit_jax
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
}
QUICK = "vit_b16 deit_s16_distilled r26_vit_s32 swin_t convnext_t resnet50 bit_r50x1 mixer_b16"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK.split() else pytest.mark.slow) for n in PUBLISHED],
)
def test_published_sizes(name):
    (params, billions), size = PUBLISHED[name], measure(vit_jax.create_model(name), (224, 224, 3))
    assert size.params == params
    assert billions is None or size.macs / 1e9 == pytest.approx(billions, rel=0.03, abs=0.05)
    assert f"| `{name}` | {params:,} | {size.macs / 1e9:.1f}G |" in manual()


def manual():
    return (ROOT / "docs/models.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_manuals_table_is_current():
    table = run_python(ROOT / "scripts/model_table.py")
    assert table.count("\n") > len(PUBLISHED) and table in manual()
