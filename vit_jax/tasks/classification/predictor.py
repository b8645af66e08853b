"""A loaded classifier."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.core.intervals import wilson_interval
from vit_jax.core.log import log
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.io.files import PathLike
from vit_jax.tasks.classification import fewshot, scoring
from vit_jax.tasks.common import class_report, evaluating
from vit_jax.tasks.common.chances import answer_lines, likeliest, sigmoid, softmax
from vit_jax.tasks.common.findings import Findings, name_of
from vit_jax.tasks.common.pictures import as_jpeg, picture_of
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.common.pretrained import Pretrained


class Classifier(Pretrained):
    """Call it on preprocessed images [N, H, W, C] for the logits; without a head, for features."""

    reads = ("classes", None)
    metrics = ("accuracy", "map")
    zeroes_head = True

    def predictions(self, inputs: Any, *, top_k: int = 5) -> Iterator[Result]:
        """For each: `file`, and `top`, a list of `index`, `label` and `probability`.

        A regression gives its `value` for `top`: a number, or a list if it has several outputs.
        """
        self._require_head()
        for file, outputs in self.outputs(inputs):
            if self.regression:
                yield {"file": file, "value": outputs.squeeze().tolist()}
            else:
                chances = (sigmoid if self.multi_label else softmax)(outputs)
                yield {"file": file, "top": likeliest(chances, top_k, "label", self.labels)}

    def lines(self, result: Result) -> Iterable[str]:
        return [result["file"], *answer_lines(result)]

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        shots: int | None = None,
        neighbours: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        findings: Findings | None = None,
    ) -> Result:
        """The `accuracy` (0 to 1), the softmax `loss`, `count` and `seen`.

        Multi-label data gives `map` and `precision_at_1` for the accuracy, and the sigmoid loss. A
        video counts once, with the mean logits of its views. With `shots`, a linear head that is
        fitted to so many training images of each class takes the place of the model's. With
        `neighbours`, the vote of so many nearest training images does.
        """
        description, data = self.description, self.open_data(dataset, tfds_data_dir, columns)
        if shots is not None or neighbours is not None:
            split = split or data.first_split("test", "val")
            return self._without_head(data, split, shots, neighbours, batch, include_seen)
        self._require_head()
        examples, seen = evaluating.to_score(description, data, split, include_seen)
        self.warn_if_untrained()
        description = description.replace(multi_label=data.multi_label or description.multi_label)
        loss = "sigmoid" if description.multi_label else "softmax"
        each = functools.partial(self._report, findings, examples) if findings else None
        batch = self.usual_batch(batch)
        evaluator = scoring.evaluator(self.model, description, examples, batch, loss, each)
        return self.score(evaluator) | {"seen": seen}

    def going_on(self) -> tuple[str, dict[str, Any]]:
        return "finetune", dict(keep_head=True, probe=False, label_smoothing=0.0)

    def summary(self, result: Result) -> Iterable[str]:
        count, loss = result["count"], f", loss {result['loss']:.4f}" if "loss" in result else ""
        if "map" in result:
            top = f"precision at 1 {result['precision_at_1']:.2%}"
            return [f"mean average precision {result['map']:.2%}, {top} (of {count}){loss}"]
        accuracy, kind = result["accuracy"], f"{result['shots']}-shot " if "shots" in result else ""
        kind += f"{result['neighbours']}-nearest-neighbour " if "neighbours" in result else ""
        right = round(accuracy * count)
        interval = "95% interval {:.1%} to {:.1%}".format(*wilson_interval(right, count))
        return [f"{kind}accuracy {accuracy:.2%} ({right} of {count}){loss}, {interval}"]

    def _report(self, findings: Findings, examples: Examples, rows: scoring.Rows) -> None:
        def item(row: int) -> Any:
            return examples.input_at(int(rows["index"][row]))

        inputs = class_report.Inputs(
            lambda row: {"file": name_of(item(row), int(rows["index"][row]))},
            lambda row: as_jpeg(picture_of(item(row), self.preprocess)),
        )
        about = findings, self.labels, inputs, rows["labels"]
        if "logits" in rows:
            class_report.add_tags(*about, sigmoid(rows["logits"]))
        else:
            class_report.add_classes(*about, rows["guess"], rows["confidence"])

    def _without_head(
        self,
        data: Dataset,
        split: str,
        shots: int | None,
        neighbours: int | None,
        batch: int | None,
        include_seen: bool,
    ) -> Result:
        if shots is not None and neighbours is not None:
            raise UserError("shots and neighbours are two ways to score features. Choose one.")
        wanted = [] if shots is None else [shots]
        episode = fewshot.Episode(data, split, wanted, include_seen=include_seen)
        evaluator = fewshot.FewShot(episode, self.model, self.preprocess, self.usual_batch(batch))
        if neighbours is None:
            log.info(
                f"Fitting a linear head to {len(episode):,} examples, for the split {split!r}."
            )
            result = dict(accuracy=self.score(evaluator)[shots], shots=shots)
        elif checked("neighbours", neighbours, Count) > len(episode):
            raise UserError(f"There are only {len(episode):,} training examples to be neighbours.")
        else:
            accuracy = self.score(functools.partial(evaluator.by_neighbours, neighbours))
            result = dict(accuracy=accuracy, neighbours=neighbours)
        result["count"] = len(episode.test)
        return result | {"seen": episode.seen if self.description.memory else episode.seen or None}

    def _require_head(self) -> None:
        if not self.labels:
            raise UserError(
                "This model has no head, so it cannot classify. Fine-tune it first, or evaluate "
                "its features with --neighbours=20."
            )
