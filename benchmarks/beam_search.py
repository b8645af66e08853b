"""Times beam search against transformers' `generate` on a Marian model of the same size.

    python benchmarks/beam_search.py [small] [base]

Needs the parity extra. Both models are random, in float32 and cached, and write the same number of
tokens. They take turns after a warm-up, so compilation is left out; it is printed on its own.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
import transformers
from figures import Figure, report

import seq2seq
from vit_jax.core.tokens import END, PAD, START
from vit_jax.layers import search

VOCAB_SIZES = {"small": 4000, "base": 37_000}
BEAM, SOURCE_LENGTH, OUTPUT_LENGTH, ROUNDS = 4, 16, 20, 5
ROOM = SOURCE_LENGTH + 50  # `translate` sizes its cache for the longest translation it allows.


def ours(size: str, source: np.ndarray) -> Callable[[], int]:
    model = seq2seq.create_model(f"transformer_{size}", VOCAB_SIZES[size], dtype="float32")
    variables = jax.jit(model.init)(jax.random.key(0), source[:1], source[:1])
    shared = variables["params"]["embedding"]["shared"]
    shared["embedding"] = shared["embedding"].at[END].set(0)  # So that no sentence ends early.
    decode = jax.jit(functools.partial(search.decode, model, length=ROOM, beam=BEAM, alpha=0.6))
    limits = np.full(len(source), OUTPUT_LENGTH)
    return lambda: int((np.asarray(decode(variables, source, limits).ids) != PAD).sum())


def theirs(size: str, source: np.ndarray) -> Callable[[], int]:
    like = seq2seq.create_model(f"transformer_{size}", VOCAB_SIZES[size])
    sizes = dict(attention_heads=like.heads, ffn_dim=like.mlp_dim)
    settings = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    settings |= dict(
        encoder_layers=like.encoder_depth,
        decoder_layers=like.decoder_depth,
        vocab_size=like.vocab_size,
        d_model=like.width,
        activation_function="relu",
        pad_token_id=PAD,
        eos_token_id=END,
        forced_eos_token_id=None,
        decoder_start_token_id=START,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.MarianConfig(**settings))
    model.eval()
    ids = torch.tensor(source)

    def generate() -> int:
        with torch.inference_mode():
            lengths = dict(min_new_tokens=OUTPUT_LENGTH, max_new_tokens=OUTPUT_LENGTH)
            return model.generate(ids, num_beams=BEAM, **lengths)[:, 1:].numel()

    return generate


def compare(size: str, batch: int) -> Iterator[Figure]:
    source = np.random.default_rng(0).integers(END + 1, VOCAB_SIZES[size], (batch, SOURCE_LENGTH))
    runs = {"ours": ours(size, source), "transformers": theirs(size, source)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            if (tokens := run()) != batch * OUTPUT_LENGTH:
                sys.exit(f"{name} wrote {tokens} tokens, not {batch * OUTPUT_LENGTH}.")
            seconds[name].append(time.perf_counter() - start)
    for name, (first, *rest) in seconds.items():
        spread = f"{min(rest):.3f} to {max(rest):.3f}; the first call {first:.1f}"
        yield Figure(f"{size}, batch {batch}: {name}", f"{np.median(rest):.3f} s ({spread})")
    ratio = np.median(seconds["transformers"][1:]) / np.median(seconds["ours"][1:])
    yield Figure(f"{size}, batch {batch}: speed-up", f"{ratio:.2f}", "at least 2", bool(ratio >= 2))


if __name__ == "__main__":
    cases = [(size, batch) for size in sys.argv[1:] or VOCAB_SIZES for batch in (1, 32)]
    sys.exit(report(figure for case in cases for figure in compare(*case)))
