import numpy as np
import pytest

import vit_jax

pytestmark = pytest.mark.hub


@pytest.mark.long
def test_googles_settings_give_googles_logits(real_vit):
    net = vit_jax.load(real_vit, activation="gelu_tanh", norm_eps=1e-6)
    image = np.sin(0.01 * np.arange(224 * 224 * 3)).reshape(1, 224, 224, 3).astype(np.float32)
    np.testing.assert_allclose(net(image)[0, :3], [-1.7893444, -0.2374346, -1.0154438], atol=1e-4)
    assert net.labels[1].startswith("goldfish")
    assert repr(net) == "Classifier(vit_b16, 86,567,656 parameters, 224x224 px, 1000 classes)"
