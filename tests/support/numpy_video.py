"""Each video model as full attention under a mask, in float64. Nothing here uses the package."""

import numpy as np

# A token's (t, y, x) and the grid's size -> what it shares with the tokens that it may see.
GROUP_OF = {
    "joint": lambda t, y, x, size: 0,
    "space": lambda t, y, x, size: t,
    "time": lambda t, y, x, size: (y, x),
    "width": lambda t, y, x, size: (t, y),
    "height": lambda t, y, x, size: (t, x),
    "local": lambda t, y, x, size: (y >= size[1] / 2, x >= size[2] / 2),
    "global": lambda t, y, x, size: (t % 2, y % 2, x % 2),
}
STEPS = {
    "joint": [("attention", "joint")],
    "factorised_attention": [("attention", "space"), ("time_attention", "time")],
    "divided": [("time_attention", "time"), ("attention", "space")],
    "sparse": [("local_attention", "local"), ("attention", "global")],
    "axial": [("time_attention", "time"), ("width_attention", "width"), ("attention", "height")],
}


def dense(x, w):
    return x @ w["kernel"] + w["bias"]


def norm(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * w["scale"] + w["bias"]


def attention(x, w, mask):
    q, k, v = (
        np.einsum("nc,chd->hnd", x, w[part]["kernel"]) + w[part]["bias"][:, None]
        for part in ("query", "key", "value")
    )
    scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) * mask
    seen = scores / scores.sum(-1, keepdims=True) @ v
    return np.einsum("hnd,hdc->nc", seen, w["out"]["kernel"]) + w["out"]["bias"]


def encoder(x, blocks, steps, size):
    """x is [class tokens + cells, D]."""
    cells = list(np.ndindex(*size))
    prefix = len(x) - len(cells)
    for block in (blocks[f"block_{n}"] for n in range(len(blocks))):
        for name, grouping in steps:
            keys = [GROUP_OF[grouping](*cell, size) for cell in cells]
            copies = sorted(set(keys)) if prefix and name == "attention" else []
            tokens = np.concatenate([*[x[:prefix]] * len(copies), x[prefix:]])
            mask = np.array([[a == b for a in copies + keys] for b in copies + keys])
            y = attention(norm(tokens, block[f"{name}_norm"]), block[name], mask)
            y = dense(y, block[f"{grouping}_gate"]) if f"{grouping}_gate" in block else y
            front = y[: len(copies)].mean(0, keepdims=True) if copies else 0 * x[:prefix]
            x = x + np.concatenate([front, y[len(copies) :]])
        hidden = dense(norm(x, block["mlp_norm"]), block["mlp"]["up"])
        x = x + dense(np.maximum(hidden, 0), block["mlp"]["down"])
    return x


def with_class_token(w, x):
    token = [w["class_token"] + w["positions"]["prefix"]] if "class_token" in w else []
    return np.concatenate([*token, x.reshape(-1, x.shape[-1])])


def forward(w, clip, variant):
    """The logits of one clip [T, H, W, C], for a model with ReLU."""
    kernel = w["embedding"]["kernel"]
    size = tuple(np.array(clip.shape[:3]) // kernel.shape[:3])
    x = np.zeros((*size, kernel.shape[-1]))
    for cell in np.ndindex(*size):
        box = tuple(
            slice(n * side, (n + 1) * side) for n, side in zip(cell, kernel.shape[:3], strict=True)
        )
        x[cell] = np.tensordot(np.float64(clip[box]), kernel, 4) + w["embedding"]["bias"]
    x += w["positions"]["grid"]
    if "time_positions" in w:
        x += w["time_positions"]["grid"][:, None, None]

    if variant in STEPS:
        x = norm(encoder(with_class_token(w, x), w["encoder"], STEPS[variant], size), w["norm"])
        return dense(x[0] if "class_token" in w else x.mean(0), w["head"])
    joint, one = STEPS["joint"], (1, *size[1:])
    x = np.array([encoder(with_class_token(w, each), w["encoder"], joint, one)[0] for each in x])
    if variant == "space":
        return dense(norm(x.mean(0), w["norm"]), w["head"])
    late = w["temporal"]
    x = with_class_token(late, norm(x, w["norm"]) + late["positions"]["grid"])
    return dense(
        norm(encoder(x, late["encoder"], joint, (size[0], 1, 1))[0], late["norm"]), w["head"]
    )
