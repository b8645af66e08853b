"""Translation. Each recipe needs `dataset`, and is English to German unless told otherwise."""

from ml_collections import ConfigDict

from seq2seq.tasks.translation.task import Translation
from vit_jax.core.errors import check_choice


def transformer_small() -> ConfigDict:
    """A pre-norm Transformer of 3+2 layers, for a laptop and some 30,000 pairs."""
    config = _laptop()
    config.model.update(name="transformer_small", pre_norm=True)
    config.epochs = 11
    return config


def rnn() -> ConfigDict:
    """A bidirectional LSTM with Luong's attention, for a laptop and some 30,000 pairs."""
    config = _laptop()
    config.model.update(name="rnn", width=128, hidden=256)
    config.epochs = 5
    return config


def wmt14_base() -> ConfigDict:
    """The 2017 paper's base model and recipe, for WMT14, on v3-8.

    The paper reports 27.3 tokenised BLEU for English to German, with the last 5 checkpoints
    averaged. This recipe has not been run at that scale.
    """
    config = Translation.default_config()
    config.model.name = "transformer_base"
    config.vocab_size = 37_000
    config.train_size = 4_508_785  # Of tfds:wmt14_translate/de-en.
    config.batch = 896  # About the paper's 25,000 tokens a side.
    config.accum_steps = None
    config.total_steps = 100_000
    config.base_lr = None
    config.warmup_steps = 4000
    config.decay_type = "rsqrt"
    config.beta2 = 0.98
    config.adam_eps = 1e-9
    config.grad_norm_clip = 0.0
    config.checkpoint_every = 1500  # The paper's ten minutes.
    config.keep_checkpoints = 5
    return config


def wmt14_big() -> ConfigDict:
    """The 2017 paper's big model and recipe, for WMT14, on v3-8.

    The paper reports 28.4 tokenised BLEU for English to German, with the last 20 checkpoints
    averaged. This recipe has not been run at that scale.
    """
    config = wmt14_base()
    config.model.name = "transformer_big"
    config.total_steps = 300_000
    config.checkpoint_every = 600
    config.keep_checkpoints = 20
    return config


def _laptop() -> ConfigDict:
    config = Translation.default_config()
    config.vocab_size = 4000
    config.dtype = "float32"
    config.batch = 128
    config.optimizer = "muon"
    config.base_lr = 6e-3
    config.beta2 = 0.98
    config.decay_type = "linear"
    config.warmup_share = 0.04
    config.weight_decay = 0.2
    config.eval_every = 1000
    return config


RECIPES = {recipe.__name__: recipe for recipe in (transformer_small, rnn, wmt14_base, wmt14_big)}


def get_config(recipe: str) -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
