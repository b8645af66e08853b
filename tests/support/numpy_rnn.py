"""The recurrent encoder-decoder's equations, for one sentence at a time and without padding."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def linear(p, x):
    return x @ p["kernel"].reshape(x.shape[-1], -1) + np.ravel(p.get("bias", 0))


def cell(p, x, c, h):
    if "ii" in p:
        i, f, g, o = (linear(p[f"i{gate}"], x) + linear(p[f"h{gate}"], h) for gate in "ifgo")
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return c, sigmoid(o) * np.tanh(c)
    r, z = (sigmoid(linear(p[f"i{gate}"], x) + linear(p[f"h{gate}"], h)) for gate in "rz")
    return c, (1 - z) * np.tanh(linear(p["in"], x) + r * linear(p["hn"], h)) + z * h


def run(p, xs, size):
    c, h, states = np.zeros(size), np.zeros(size), []
    for x in xs:
        c, h = cell(p, x, c, h)
        states.append(h)
    return np.array(states)


def encode(model, p, x):
    for layer in range(model.depth):
        if model.bidirectional:
            forward = run(p[f"forward_{layer}"], x, model.hidden // 2)
            backward = run(p[f"backward_{layer}"], x[::-1], model.hidden // 2)[::-1]
            x, summary = np.hstack([forward, backward]), np.hstack([forward[-1], backward[0]])
        else:
            x = run(p[f"forward_{layer}"], x, model.hidden)
            summary = x[-1]
    if model.self_attention == "dot":
        x = x + softmax(x @ x.T / np.sqrt(model.hidden)) @ x
    if model.self_attention == "qkv":
        q, k, v = (linear(p["attention"][name], x) for name in ("query", "key", "value"))
        x = x + linear(p["attention"]["out"], softmax(q @ k.T / np.sqrt(model.hidden)) @ v)
    return x, summary


def attend(model, params, h, y, states, t):
    p, memory = params["decoder"].get("attention"), params.get("memory")
    scores = {
        "additive": lambda: linear(
            p["energy"], np.tanh(linear(p["query"], h) + linear(memory["key"], states))
        )[:, 0],
        "dot": lambda: states @ h,
        "general": lambda: linear(memory["key"], states) @ h,
        "qkv": lambda: linear(memory["key"], states) @ linear(p["query"], h) / np.sqrt(len(h)),
        "location": lambda: linear(p["location"], np.hstack([h, y]))[: len(states)],
    }[model.score]()
    positions, weights = np.arange(len(states)), np.zeros(len(states))
    if model.span == "global":
        weights = softmax(scores)
    elif model.span == "hard":
        weights[scores.argmax()] = 1
    else:
        centre = min(t, len(states) - 1)
        if model.span == "local_predictive":
            inner = np.tanh(linear(p["centre_hidden"], h))
            centre = len(states) * sigmoid(linear(p["centre"], inner))
        near = abs(positions - centre) <= model.window
        weights[near] = softmax(scores[near])
        if model.span == "local_predictive":
            weights *= np.exp(-((positions - centre) ** 2) / (2 * (model.window / 2) ** 2))
    values = linear(memory["value"], states) if model.score == "qkv" else states
    return weights @ values


def logits(model, params, source, target):
    names = ("shared",) * 3 if model.tie_embeddings else ("source", "target", "output")
    tables = [np.float64(params["embedding"][name]["embedding"]) for name in names]
    states, summary = encode(model, params["encoder"], tables[0][source] * np.sqrt(model.width))
    hs = np.split(np.tanh(linear(params["bridge"], summary)), model.depth)
    cs, output, outputs = [0] * model.depth, np.zeros(model.width), []
    before = model.score in ("additive", "location")
    for t, y in enumerate(tables[1][target] * np.sqrt(model.width)):
        context = attend(model, params, hs[-1], y, states, t) if before else summary
        x = np.hstack([y, context if before or model.score == "none" else output])
        for layer in range(model.depth):
            cs[layer], hs[layer] = cell(params["decoder"][f"cell_{layer}"], x, cs[layer], hs[layer])
            x = hs[layer]
        if not before and model.score != "none":
            context = attend(model, params, x, y, states, t)
        output = np.tanh(linear(params["decoder"]["combine"], np.hstack([context, x])))
        outputs.append(output)
    return np.array(outputs) @ tables[2].T
