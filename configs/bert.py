"""BERT. Each recipe needs `dataset`.

A paper's result is the published one (Devlin et al., 2019): none has been rerun here.
"""

from ml_collections import ConfigDict

from seq2seq.tasks.bert.finetuning import Finetuning
from seq2seq.tasks.bert.pretraining import Pretraining
from vit_jax.core.errors import check_choice


def pretrain() -> ConfigDict:
    """A tiny BERT and its vocabulary from the plain text in `dataset`, for a laptop."""
    config = Pretraining.default_config()
    config.model.update(name="bert_tiny", heads=4, attention_dropout=0.0)
    config.update(vocab_size=4000, max_length=64, dtype="float32", batch=64, total_steps=3000)
    config.update(optimizer="muon", base_lr=8e-3, beta2=0.98, weight_decay=0.1)
    config.update(decay_type="linear", warmup_share=0.05)
    config.masking.short_share = 0.1
    return config


def classify() -> ConfigDict:
    """Fine-tunes `init` on the labelled texts or pairs in `dataset`: classes, or numbers."""
    config = _paper(Finetuning.default_config(), rate=5e-5)
    config.update(batch=32, accum_steps=None, keep_checkpoints=1)
    return config


def distil() -> ConfigDict:
    """A TinyBERT of 4 blocks, which learns `dataset` from the fine-tuned BERT `teacher.source`."""
    config = _paper(Finetuning.default_config(), rate=5e-4)
    config.model.name = "tinybert_4"
    config.update(batch=64, accum_steps=None, keep_checkpoints=1, length_buckets=4)
    return config


def pretrain_base() -> ConfigDict:
    """The paper's BERT-base, for the first 90% of its steps, at 128 tokens, on v3-8."""
    config = _paper(Pretraining.default_config(), rate=1e-4)
    config.model.name = "bert_base"
    config.update(batch=256, accum_steps=None, total_steps=900_000, warmup_steps=10_000)
    config.update(end_lr=1e-5, train_size=33_000_000)  # About its 3.3 billion words.
    config.masking.short_share = 0.1
    return config


def pretrain_large() -> ConfigDict:
    """The same for BERT-large, on v3-32."""
    config = pretrain_base()
    config.model.update(name="bert_large", scan=True, remat=True)
    return config


def pretrain_512() -> ConfigDict:
    """The last 10% of the paper's steps, at 512 tokens, from the first part as `init`, on v3-32."""
    config = pretrain_base()
    config.model.update(name=None, scan=True, remat=True)
    config.update(max_length=512, total_steps=100_000, train_size=8_100_000)
    config.update(base_lr=1e-5, end_lr=0.0, warmup_steps=1000)
    return config


def glue() -> ConfigDict:
    """The paper's fine-tuning of `init`, for a `dataset` such as tfds:glue/mrpc.

    It takes the best of the rates 2e-5 to 5e-5 on the validation split, and reports a mean of 79.6
    on the test splits for BERT-base.
    """
    config = _paper(Finetuning.default_config(), rate=2e-5)
    config.update(batch=32, accum_steps=None, epochs=3.0)
    return config


def _paper(config: ConfigDict, rate: float) -> ConfigDict:
    config.update(base_lr=rate, decay_type="linear", weight_decay=0.01, adam_eps=1e-6)
    return config


RECIPES = {
    recipe.__name__: recipe
    for recipe in (pretrain, classify, distil, pretrain_base, pretrain_large, pretrain_512, glue)
}


def get_config(recipe: str) -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
