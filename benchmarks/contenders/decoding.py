"""Beam search with a random Transformer: ours, and transformers' `generate` on a Marian model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from contenders.protocol import Case, Entry, serve

# The vocabulary, the width, the two depths and the heads. The MLP is four times the width.
SIZES = dict(small=(4000, 128, 3, 2, 4), base=(37_000, 512, 6, 6, 8))
BEAM, OUTPUT_LENGTH = 4, 20
_RESERVED = 10


def ours(case: Case) -> Entry:
    import jax

    import seq2seq
    from seq2seq.tasks.translation.predictor import compiled_search
    from vit_jax.core.tokens import END, PAD
    from vit_jax.runtime import meshes
    from vit_jax.runtime.allocator import reuse_freed_memory

    reuse_freed_memory()
    vocabulary, width, encoder, decoder, heads = SIZES[case.size]
    sizes = dict(width=width, encoder_depth=encoder, decoder_depth=decoder, heads=heads)
    model = seq2seq.create_model(
        "transformer_base", vocabulary, dtype="float32", mlp_dim=4 * width, **sizes
    )
    source, limits = _source(case), np.full(case.batch, OUTPUT_LENGTH)
    variables = jax.jit(model.init)(jax.random.key(0), source[:1], source[:1])
    shared = variables["params"]["embedding"]["shared"]
    shared["embedding"] = shared["embedding"].at[END].set(0)  # So that no sentence ends early.
    room = case.tokens + 50  # `translate` sizes its cache for the longest translation it allows.
    decode = compiled_search(model, meshes.create_mesh(), room, BEAM, 0.6)
    return _entry(case, lambda: (np.asarray(decode(variables, source, limits).ids) != PAD).sum())


def from_transformers(case: Case) -> Entry:
    import torch
    import transformers

    vocabulary, width, encoder, decoder, heads = SIZES[case.size]
    sizes = dict(attention_heads=heads, ffn_dim=4 * width)
    settings: Any = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    settings |= dict(encoder_layers=encoder, decoder_layers=decoder, activation_function="relu")
    settings |= dict(vocab_size=vocabulary, d_model=width, forced_eos_token_id=None)
    settings |= dict(pad_token_id=0, decoder_start_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.MarianConfig(**settings))
    model.eval()
    ids = torch.tensor(_source(case))

    def generate() -> int:
        with torch.inference_mode():
            lengths = dict(min_new_tokens=OUTPUT_LENGTH, max_new_tokens=OUTPUT_LENGTH)
            return model.generate(ids, num_beams=BEAM, **lengths)[:, 1:].numel()

    return _entry(case, generate)


def _source(case: Case) -> np.ndarray:
    shape = case.batch, case.tokens
    return np.random.default_rng(0).integers(_RESERVED, SIZES[case.size][0], shape)


def _entry(case: Case, count_written: Callable[[], int]) -> Entry:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            if (written := count_written()) != case.batch * OUTPUT_LENGTH:
                raise RuntimeError(f"It wrote {written} tokens, and not {OUTPUT_LENGTH} a row.")

    return Entry(case.dtype, {"generate": run}, lambda: None)


if __name__ == "__main__":
    serve({"ours": ours, "transformers": from_transformers})
