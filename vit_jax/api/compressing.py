"""`compress`: a smaller model from a trained one, and what that has cost."""

import dataclasses
import math
import time
from typing import Any

import jax

from vit_jax.api.configs import load_config
from vit_jax.api.exporting import export
from vit_jax.api.loading import as_loaded
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, PositiveShare, checked
from vit_jax.core.log import log
from vit_jax.core.trees import named_leaves
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.publishing import check_free
from vit_jax.models.common.registry import find_model
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import pruning, quantising
from vit_jax.tasks.common.predictor import Predictor, Result
from vit_jax.training.config import derive_schedule, set_unset
from vit_jax.training.task import create_task

BATCH = 16
_SCORES = ("accuracy", "spearman", "bleu", "map", "mask_accuracy", "count")
_TIMINGS = 5


def compress(
    net: Predictor | PathLike,
    out: PathLike,
    *,
    heads: float | None = None,
    int8: bool = False,
    dataset: Any = None,
    examples: int = 256,
) -> dict[str, Result]:
    """Writes a smaller model, and gives its figures `before` and `after`.

    Those are its `parameters`, its `heads` and the `bytes` of its weights. With a data set, they
    also have the `seconds` of a forward pass on 16 examples, and the scores on the validation split
    or a holdout.

    Args:
      net: a ViT, a BERT or a Transformer from `load`, or a source for it.
      out: a new folder, which is then a source itself.
      heads: the share of the attention heads to keep.
      int8: store the weights in 8 bits, and multiply 8-bit integers.
      dataset: labelled data. Its training split decides which heads are kept.
      examples: how many of them are read for that.
    """
    if heads is None and not int8:
        raise UserError("Say how to compress it: give --heads=SHARE, --int8, or both.")
    if heads is not None:
        heads = checked("heads", heads, PositiveShare)
        if dataset is None:
            raise UserError("The heads are chosen on training data. Add --dataset=DATASET.")
    steps = math.ceil(checked("examples", examples, Count) / BATCH)
    check_free(any_path(out))
    small = net = as_loaded(net)
    if int8:
        quantising.check_model(net.description)
    if heads:
        pruning.check_model(net)
    task = None if dataset is None else task_for(net, dataset)
    if task and heads:
        score = pruning.importance(task, net.variables, steps)
        kept = pruning.in_rounds(pruning.heads_of(net), heads, score)
        # The choice has seen the training data, so no later score may count it as new.
        seen = net.description.replace(memory=task.description.memory)
        small = pruning.removed(dataclasses.replace(net, description=seen), kept)
    if int8 or net.description.options.get(quantising.OPTION):
        small = quantising.rounded(small)
    export(small, out)
    if not task:
        log.info("With --dataset, the speed and the scores are measured too.")
        return dict(before=sizes(net), after=sizes(small))
    after = sizes(small) | figures(small, task_for(small, dataset))
    return dict(before=sizes(net) | figures(net, task), after=after)


def task_for(net: Predictor, dataset: Any) -> Any:
    """One that would go on training the model just as it is, but without dropout."""
    (recipe, fields), spec = net.going_on(), find_model(net.description.model)
    still = {name: 0.0 for name in spec.defaults if name.endswith(("dropout", "drop_path"))}
    fields |= dict(init=net, dataset=dataset, batch=BATCH, total_steps=1, warmup_steps=1)
    fields |= dict(model=still, accum_steps=1, dtype=net.model.dtype)
    task = create_task(config := load_config(recipe, **fields))
    derive_schedule(config)
    set_unset(config, batch_eval=BATCH)
    if named_leaves(net.variables).keys() - task.pretrained().keys():
        raise UserError(
            f"The model has no trained head for the labels of {config.dataset}. Name them as it "
            "does, or fine-tune it on them first."
        )
    return task


def figures(net: Predictor, task: Any) -> Result:
    scores = {
        k: x for each in task.evaluators() for k, x in net.score(each).items() if k in _SCORES
    }
    forward = jit_forward(lambda *x: task.loss(*x, jax.random.key(0)).total)
    batch, times = jax.device_put(task.batches()[0]), []
    for _ in range(1 + _TIMINGS):
        start = time.perf_counter()
        forward(net.variables, batch).block_until_ready()
        times.append(time.perf_counter() - start)
    return dict(seconds=min(times[1:]), **scores)


def sizes(net: Predictor) -> Result:
    return dict(
        parameters=sum(x.size for x in jax.tree.leaves(net.variables["params"])),
        heads=sum(map(len, pruning.heads_of(net).values())),
        bytes=sum(x.nbytes for x in quantising.for_storage(net.description, net.arrays()).values()),
    )
