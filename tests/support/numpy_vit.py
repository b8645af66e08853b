"""Random checkpoints under Google's and big_vision's names, and the ViT paper's equations on them.

Nothing here uses the package.
"""

import numpy as np

OLD = ("MultiHeadDotProductAttention_1", "LayerNorm_2", "MlpBlock_3")
NEW = ("MultiHeadDotProductAttention_0", "LayerNorm_1", "MlpBlock_0")
POOL = ("MultiHeadDotProductAttention_0", "LayerNorm_0", "MlpBlock_0")
GOOGLE_POSITIONS = "Transformer/posembed_input/pos_embedding"
PATCH, DEPTH, HEADS, HIDDEN = 4, 2, 2, 24


def checkpoint(
    names=NEW,
    positions=GOOGLE_POSITIONS,
    tokens=10,
    pool="token",
    pre_logits=0,
    classes=5,
    width=16,
):
    shapes = {}

    def layer(name, inputs, outputs):
        shapes[f"{name}/kernel"], shapes[f"{name}/bias"] = (*inputs, *outputs), outputs

    def norm(name):
        shapes[f"{name}/scale"] = shapes[f"{name}/bias"] = (width,)

    def attention_and_mlp(at, attention, mlp_norm, mlp):
        for part in ("query", "key", "value"):
            layer(f"{at}/{attention}/{part}", (width,), (HEADS, width // HEADS))
        layer(f"{at}/{attention}/out", (HEADS, width // HEADS), (width,))
        norm(f"{at}/{mlp_norm}")
        layer(f"{at}/{mlp}/Dense_0", (width,), (HIDDEN,))
        layer(f"{at}/{mlp}/Dense_1", (HIDDEN,), (width,))

    layer("embedding", (PATCH, PATCH, 3), (width,))
    if positions:
        shapes[positions] = (1, tokens, width)
    if pool == "token":
        shapes["cls"] = (1, 1, width)
    if pool == "attention":
        shapes["MAPHead_0/probe"] = (1, 1, width)
        attention_and_mlp("MAPHead_0", *POOL)
    for n in range(DEPTH):
        norm(f"Transformer/encoderblock_{n}/LayerNorm_0")
        attention_and_mlp(f"Transformer/encoderblock_{n}", *names)
    norm("Transformer/encoder_norm")
    if pre_logits:
        layer("pre_logits", (width,), (pre_logits,))
    layer("head", (pre_logits or width,), (classes,))
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def layers(w):
    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}/scale"] + w[f"{name}/bias"]

    def mlp(x, name):
        h = dense(x, f"{name}/Dense_0")
        gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        return dense(gelu, f"{name}/Dense_1")

    return dense, norm, mlp


def embed(w, image, name):
    """The (row, column) of each patch, and its token."""
    size = len(w[f"{name}/kernel"])
    cells = list(np.ndindex(image.shape[0] // size, image.shape[1] // size))
    patches = [image[y * size :, x * size :][:size, :size] for y, x in cells]
    return cells, [np.tensordot(p, w[f"{name}/kernel"], 3) for p in patches] + w[f"{name}/bias"]


def forward(arrays, image, names=NEW):
    """The logits of one image [H, W, C], in float64."""
    w = {name: array.astype(np.float64) for name, array in arrays.items()}
    dense, norm, mlp = layers(w)

    def attention(x, context, name):
        total = w[f"{name}/out/bias"]
        for head in range(HEADS):
            q, k, v = (
                source @ w[f"{name}/{part}/kernel"][:, head] + w[f"{name}/{part}/bias"][head]
                for part, source in (("query", x), ("key", context), ("value", context))
            )
            scores = np.exp(q @ k.T / np.sqrt(q.shape[1]))
            total = (
                total + scores / scores.sum(1, keepdims=True) @ v @ w[f"{name}/out/kernel"][head]
            )
        return total

    cells, x = embed(w, image, "embedding")
    table = next((a[0] for name, a in w.items() if name.endswith("pos_embedding")), None)
    if table is None:
        quarter = x.shape[1] // 4
        omega = 10_000.0 ** (-np.arange(quarter) / (quarter - 1))
        waves = [[f(t * omega) for t in (x, y) for f in (np.sin, np.cos)] for y, x in cells]
        table = np.reshape(waves, x.shape)
    if "cls" in w:
        x = np.concatenate([w["cls"][0], x])
    x[-len(table) :] += table

    for n in range(DEPTH):
        at = f"Transformer/encoderblock_{n}"
        y = norm(x, f"{at}/LayerNorm_0")
        x = x + attention(y, y, f"{at}/{names[0]}")
        x = x + mlp(norm(x, f"{at}/{names[1]}"), f"{at}/{names[2]}")
    x = norm(x, "Transformer/encoder_norm")

    if "MAPHead_0/probe" in w:
        x = attention(w["MAPHead_0/probe"][0], x, f"MAPHead_0/{POOL[0]}")[0]
        x = x + mlp(norm(x, f"MAPHead_0/{POOL[1]}"), f"MAPHead_0/{POOL[2]}")
    else:
        x = x[0] if "cls" in w else x.mean(0)
    if "pre_logits/kernel" in w:
        x = np.tanh(dense(x, "pre_logits"))
    return dense(x, "head")
