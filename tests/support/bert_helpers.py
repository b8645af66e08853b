import numpy as np
from helpers import random_variables

import seq2seq
from seq2seq.models.bert.extras import BertExtras
from vit_jax.data.text.wordpiece import SPECIALS, WordPiece
from vit_jax.models.common.registry import find_model
from vit_jax.weights.description import Description

# Within a topic, each word follows the one before.
TOPICS = [["ant", "bee", "cow", "dog"], ["red", "green", "blue", "pink"]]
PIECES = [*SPECIALS, *TOPICS[0], *TOPICS[1], ".", "##s", "##y"]
SMALL = dict(width=32, depth=2, heads=2, mlp_dim=32, max_positions=16, dropout=0.0)
RUN = dict(batch=32, max_length=12, optimizer="adamw", base_lr=3e-3, checkpoint_every=1000)


def vocabulary():
    return WordPiece.of_pieces(PIECES, "The test's vocabulary")


def write_topics(file, documents=40):
    sentences = [" ".join(words) + " ." for words in TOPICS]
    file.write_text("\n\n".join(" ".join([sentences[n % 2]] * 6) for n in range(documents)))
    return file


def pretrain(workdir, dataset, **fields):
    fields = RUN | dict(model=SMALL, total_steps=600) | fields
    return seq2seq.train("bert:pretrain", workdir, dataset=dataset, **fields)


def phrases(count, seed):
    """(three words of one topic, its number)"""
    rng = np.random.default_rng(seed)
    return [(" ".join(rng.choice(TOPICS[n], 3)), int(n)) for n in rng.integers(2, size=count)]


def write_table(file, header, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows]))
    return file


def random_bert(targets, **options):
    seq2seq.list_models()  # Registers them.
    words = vocabulary()
    text = BertExtras(len(words), words, 12, targets).to_json()
    known = Description("bert_tiny", find_model("bert_tiny").resolve(SMALL | options), extras=text)
    model = seq2seq.TextEncoder.create_model(known, "float32")
    return seq2seq.TextEncoder(model, random_variables(model, np.ones((1, 2), np.int32)), known)
