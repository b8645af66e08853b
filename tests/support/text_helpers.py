import numpy as np

import seq2seq

TINY = {
    "transformer_small": dict(width=16, encoder_depth=1, decoder_depth=2, heads=2, mlp_dim=24),
    "rnn": dict(width=6, hidden=8),
}
VOCAB = 11
SOURCE = np.array([[5, 6, 7, 8, 9, 10, 3], [5, 6, 7, 3, 0, 0, 0]])
TARGET = np.array([[2, 4, 9, 5, 8, 6], [2, 10, 7, 4, 4, 5]])

WORDS = dict(dog="Hund", cat="Katze", runs="läuft", eats="isst", red="rot", big="groß")
TINY_RUN = {
    **{"model.width": 32, "model.mlp_dim": 64, "model.encoder_depth": 1, "model.decoder_depth": 1},
    "optimizer": "adamw",
    "base_lr": 0.01,
    "batch": 32,
    "total_steps": 400,
    "checkpoint_every": 200,
    "max_length": 8,
}


def tiny(name, vocab_size=VOCAB, **options):
    return seq2seq.create_model(name, vocab_size, dtype="float32", **TINY[name] | options)


def toy_pairs(count, seed):
    """Four or five words, translated one by one."""
    rng = np.random.default_rng(seed)
    sentences = [rng.permutation(list(WORDS))[: rng.integers(4, 6)] for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def write_split(folder, split, pairs):
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        text = "".join(f"{line}\n" for line in lines)
        (folder / f"{split}.{language}").write_text(text, encoding="utf-8")
    return folder


def train_toy(workdir, dataset, **overrides):
    fields = TINY_RUN | overrides
    return seq2seq.train("translate:transformer_small", workdir, dataset=dataset, **fields)
