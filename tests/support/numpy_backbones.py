"""Random hybrids and Mixers under Google's names, and their equations. Nothing uses the package."""

import numpy as np
import numpy_vit

GROUPS = 32


def _random(shapes):
    rng = np.random.default_rng(1)
    return {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def hybrid_checkpoint(depths, patch, tokens, vector=(1, 1, 1), width=64):
    shapes = {}

    def layer(conv, norm, size, inputs, outputs):
        shapes[f"{conv}/kernel"] = (size, size, inputs, outputs)
        shapes[f"{norm}/scale"] = shapes[f"{norm}/bias"] = (*vector, outputs)

    layer("conv_root", "gn_root", 7, 3, channels := width)
    for stage, depth in enumerate(depths):
        inner = width * 2**stage
        for unit in range(depth):
            at = f"block{stage + 1}/unit{unit + 1}"
            if unit == 0:
                layer(f"{at}/conv_proj", f"{at}/gn_proj", 1, channels, 4 * inner)
            layer(f"{at}/conv1", f"{at}/gn1", 1, channels, inner)
            layer(f"{at}/conv2", f"{at}/gn2", 3, inner, inner)
            layer(f"{at}/conv3", f"{at}/gn3", 1, inner, channels := 4 * inner)
    shapes["embedding/kernel"] = (patch, patch, channels, 16)
    return numpy_vit.checkpoint(tokens=1 + tokens) | _random(shapes)


def _windows(x, size, stride, fill):
    """[H, W, C] -> [h, w, size, size, C] with "SAME" padding, whose odd cell goes at the end."""
    counts = [-(-side // stride) for side in x.shape[:2]]
    extra = [
        max((n - 1) * stride + size - side, 0) for n, side in zip(counts, x.shape, strict=False)
    ]
    x = np.pad(x, [*((e // 2, e - e // 2) for e in extra), (0, 0)], constant_values=fill)
    cut = [x[i * stride :, j * stride :][:size, :size] for i, j in np.ndindex(*counts)]
    return np.reshape(cut, (*counts, size, size, -1))


def hybrid_forward(arrays, image, depths):
    w = {name: array.astype(np.float64) for name, array in arrays.items()}

    def layer(x, conv, norm, stride=1):
        kernel = w[f"{conv}/kernel"]
        kernel = (kernel - kernel.mean((0, 1, 2))) / (kernel.std((0, 1, 2)) + 1e-5)
        x = np.tensordot(_windows(x, len(kernel), stride, 0), kernel, 3)
        groups = [(g - g.mean()) / np.sqrt(g.var() + 1e-6) for g in np.split(x, GROUPS, -1)]
        return np.concatenate(groups, -1) * w[f"{norm}/scale"].ravel() + w[f"{norm}/bias"].ravel()

    x = np.maximum(layer(image, "conv_root", "gn_root", 2), 0)
    x = _windows(x, 3, 2, -np.inf).max((2, 3))
    for stage, depth in enumerate(depths):
        for unit in range(depth):
            at, stride = f"block{stage + 1}/unit{unit + 1}", 2 if stage > 0 and unit == 0 else 1
            y = np.maximum(layer(x, f"{at}/conv1", f"{at}/gn1"), 0)
            y = np.maximum(layer(y, f"{at}/conv2", f"{at}/gn2", stride), 0)
            y = layer(y, f"{at}/conv3", f"{at}/gn3")
            x = layer(x, f"{at}/conv_proj", f"{at}/gn_proj", stride) if unit == 0 else x
            x = np.maximum(x + y, 0)
    return numpy_vit.forward(arrays, x)


def mixer_checkpoint(tokens, width=16):
    shapes = {"stem/kernel": (4, 4, 3, width), "stem/bias": (width,)}
    layers, norms = {"head": (width, 5)}, ["pre_head_layer_norm"]
    for at in ("MixerBlock_0", "MixerBlock_1"):
        norms += [f"{at}/LayerNorm_0", f"{at}/LayerNorm_1"]
        for mlp, sizes in (("token_mixing", (tokens, 7)), ("channel_mixing", (width, 24))):
            layers |= {f"{at}/{mlp}/Dense_0": sizes, f"{at}/{mlp}/Dense_1": sizes[::-1]}
    for name, sizes in layers.items():
        shapes |= {f"{name}/kernel": sizes, f"{name}/bias": sizes[1:]}
    return _random(
        shapes | {f"{name}/{leaf}": width for name in norms for leaf in ("scale", "bias")}
    )


def mixer_forward(arrays, image):
    w = {name: array.astype(np.float64) for name, array in arrays.items()}
    dense, norm, mlp = numpy_vit.layers(w)
    _, x = numpy_vit.embed(w, image, "stem")
    for at in ("MixerBlock_0", "MixerBlock_1"):
        x = x + mlp(norm(x, f"{at}/LayerNorm_0").T, f"{at}/token_mixing").T
        x = x + mlp(norm(x, f"{at}/LayerNorm_1"), f"{at}/channel_mixing")
    return dense(norm(x, "pre_head_layer_norm").mean(0), "head")
