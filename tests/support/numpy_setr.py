"""SETR-L's heads in the order of the paper's equations, for one image, in float64."""

import numpy as np


def resize(x, size, align_corners=False):
    for axis, new in enumerate(size):
        old = x.shape[axis]
        at = (
            np.linspace(0, old - 1, new)
            if align_corners
            else (np.arange(new) + 0.5) * old / new - 0.5
        )
        x = np.apply_along_axis(lambda row, at=at: np.interp(at, range(len(row)), row), axis, x)
    return x


def heads(kind, variables, blocks, size):
    """`blocks` has the output [h, w, D] of all 24. Gives the main logits, then the auxiliary."""
    params, stats = variables["params"]["head"], variables["batch_stats"]["head"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * params[name]["scale"] + params[name]["bias"]

    def conv(x, name):
        kernel = params[name]["kernel"]
        edge = len(kernel) // 2
        padded, y = np.pad(x, [(edge, edge), (edge, edge), (0, 0)]), 0
        for i, j in np.ndindex(kernel.shape[:2]):
            y = y + padded[i : i + x.shape[0], j : j + x.shape[1]] @ kernel[i, j]
        return y + params[name].get("bias", 0)

    def unit(x, name):
        learned, seen = params[f"{name}_norm"], stats[f"{name}_norm"]
        x = (conv(x, name) - seen["mean"]) / np.sqrt(seen["var"] + 1e-5)
        return np.maximum(x * learned["scale"] + learned["bias"], 0)

    def times(x, factor, **options):
        return resize(x, (factor * x.shape[0], factor * x.shape[1]), **options)

    if kind == "setr_mla":
        total, levels, streams = 0, [], []
        for n, block in enumerate((23, 17, 11, 5)):
            total = total + unit(norm(blocks[block], f"norm_{n}"), f"lateral_{n}")
            levels.append(unit(total, f"level_{n}"))
            stream = unit(unit(levels[-1], f"stream_{n}_0"), f"stream_{n}_1")
            streams.append(times(stream, 4, align_corners=True))
        features = [np.concatenate(streams, -1), *levels]
    else:
        x, progressive = norm(blocks[23], "norm"), kind == "setr_pup"
        if progressive:
            for n in range(3):
                x = times(unit(x, f"conv_{n}"), 2)
        features = [unit(x, "conv_3" if progressive else "conv")]
        for n, block in enumerate((9, 14, 19, 23)[: 3 + progressive]):
            x = unit(norm(blocks[block], f"norm_{n}"), f"auxiliary_{n}")
            features.append(times(x, 4) if progressive else x)
    names = ["classifier", *(f"classifier_{n}" for n in range(4))]
    return [resize(conv(x, name), size) for x, name in zip(features, names, strict=False)]
