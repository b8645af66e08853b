"""Dense captions: finding the events of a video, and describing each."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vit_jax.core.fields import Fields, PositiveShare
from vit_jax.core.tokens import PAD
from vit_jax.core.trees import Variables
from vit_jax.data.captions.events import frames_of, open_events
from vit_jax.data.loader import Batch
from vit_jax.data.media import VIDEOS
from vit_jax.data.summary import Inspection
from vit_jax.data.video.decoding import open_video
from vit_jax.data.video.preprocessing import Clips
from vit_jax.tasks.captioning import scoring
from vit_jax.tasks.captioning.predictor import BEAM, CaptionPredictor, with_text
from vit_jax.tasks.captioning.task import Captioning
from vit_jax.tasks.common import inspecting
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.pictures import in_a_grid
from vit_jax.tasks.common.predictor import Program, Result
from vit_jax.tasks.common.terms import as_loss, token_losses
from vit_jax.training.task import Loss, register_task

_LEAST_SCORE, _CAPTION_WEIGHT = 0.5, 0.25
_LEAST_VISIBLE = 0.5  # Of an event, for it to stay in a part of the video.


class EventAugmentation(Fields):
    min_part: PositiveShare = 0.8  # Train on a random part of a video, of at least this share.


class EventPredictor(CaptionPredictor):
    """For each video, `predict` gives `events` in order: `start`, `end`, `score` and `caption`.

    Times are in seconds. A folder of frames counts as one frame a second.
    """

    reads = ("events",)
    reader = staticmethod(open_events)
    media = VIDEOS

    def answer(self, item: Any, beam: int) -> Result:
        frames, duration = frames_of(item, self.preprocess, self.model.video_frames)
        found = self.compiled(self.variables, self.preprocess.normalize(frames)[None], beam)
        row = {name: x[0] for name, x in jax.device_get(found).items()}
        return {"events": self._events(row | {"duration": duration})}

    def lines(self, result: Result) -> Iterable[str]:
        return self.title(result), *(f"  {_in_words(each)}" for each in result["events"])

    def picture(self, item: Any, result: Result) -> Any:
        """The middle of each event."""
        with open_video(item) as video:
            times = sorted((x["start"] + x["end"]) / 2 for x in result["events"]) or [0.0]
            shown = [self.preprocess.decode(frame) for frame in video.frames(times)]
        return with_text(in_a_grid(shown), map(_in_words, result["events"]))

    def row(self, example: tuple[Any, Any]) -> Batch:
        video, accounts = example
        frames, duration = frames_of(video, self.preprocess, self.model.video_frames, accounts[0])
        return {"input": frames, "duration": np.float32(duration)}

    def scores(
        self, rows: Sequence[Batch], examples: Sequence[Any], findings: Findings | None
    ) -> Result:
        found = [self._events(row) for row in rows]
        if findings:
            pairs = zip(examples, found, strict=True)
            findings.rows += [{"file": file, **each} for (file, _), own in pairs for each in own]
        return scoring.of_events(found, [accounts for _, accounts in examples])

    def describe(self, variables: Variables, inputs: Any, beam: int = BEAM) -> dict[str, jax.Array]:
        """`spans` [N, K, 2] as shares of the video, `scores` [N, K] and `ids` [N, K, L]."""
        found: Any = self.model.apply(variables, inputs)
        masked, scores = found["features"], found["scores"]
        ids = super().describe(variables, masked.reshape(-1, *masked.shape[2:]), beam)["ids"]
        spans = found["spans"] / self.model.video_frames
        return dict(spans=spans, scores=scores, ids=ids.reshape(*scores.shape, ids.shape[-1]))

    def usual_batch(self, given: int | None) -> int:
        return given or jax.device_count()

    def program(self) -> Program:
        function, (images,), *more = super().program()
        shape = images.shape[0], self.model.video_frames, *images.shape[1:]
        return Program(function, (jax.ShapeDtypeStruct(shape, np.float32),), *more)

    def _events(self, row: Batch) -> list[Result]:
        events = [
            dict(start=span[0], end=span[1], score=score, caption=self.vocabulary.decode(ids))
            for span, score, ids in zip(
                (row["spans"] * row["duration"]).tolist(),
                row["scores"].tolist(),
                row["ids"],
                strict=True,
            )
            if score >= _LEAST_SCORE
        ]
        return sorted(events, key=lambda each: each["start"] + each["end"])


@register_task("dense_captioning")
class DenseCaptioning(Captioning):
    """Its batches hold frames as `input`, `spans` in random order, and the first ones' `ids`."""

    class Config(Captioning.Config, without=("columns",)):
        augment: Fields = EventAugmentation()

    Predictor = EventPredictor
    recipe = "caption:events"
    head, unit = "masked_transformer", "videos"
    usual_epochs, usual_batches = 20, 1

    def texts(self) -> list[list[str]]:
        return [account.sentences for own in self.train.targets for account in own]

    def derive(self) -> None:
        self._slots = max([self.config.captions, *map(len, self.texts() if self.data else ())])
        super().derive()

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        (video, accounts), count = example, self.model.video_frames
        events, share = accounts[rng.integers(len(accounts))], rng.uniform(self.augment.min_part, 1)
        part = (1 - share) * rng.random() + np.array([0, share])
        frames, duration = frames_of(video, self.preprocessing, count, events, part)
        whole = (events.spans / duration - part[0]) / share * count
        cut = whole.clip(0, count)
        is_shown = np.ptp(cut, axis=1) > _LEAST_VISIBLE * np.ptp(whole, axis=1)
        order, spans = (
            rng.permutation(np.flatnonzero(is_shown)),
            np.zeros((self._slots, 2), np.float32),
        )
        spans[: len(order)] = cut[order]
        return dict(
            input=frames, spans=spans, ids=self.as_ids([events.sentences[n] for n in order])
        )

    def largest_batch(self) -> Batch:
        batch = super().largest_batch()
        frames = batch["input"][:, None].repeat(self.model.video_frames, 1)
        return batch | dict(input=frames, spans=np.zeros((1, self._slots, 2), np.float32))

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        frames, ids = self.preprocessing.normalize(batch["input"]), batch["ids"]
        inputs, is_token = (frames, batch["spans"], ids[..., :-1]), ids[..., 1:] != PAD
        (terms, masks, logits), collections = self.apply(
            variables, *inputs, key=key, method="learn"
        )
        tokens = token_losses(logits, ids[..., 1:], self.config.label_smoothing).sum((1, 2))
        terms["caption_loss"] = _CAPTION_WEIGHT * tokens / jnp.maximum(is_token.sum((1, 2)), 1)
        is_event = is_token[..., 0]
        terms["mask_loss"] = masks.sum(1, where=is_event) / jnp.maximum(is_event.sum(1), 1)
        return as_loss(terms, collections)

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        data = cls(config).open_data().trained_on(config.train_split)
        return inspecting.inspect(data, Clips(frames=1), cls.draw_label)


def _in_words(event: Result) -> str:
    return f"{event['start']:.1f} to {event['end']:.1f} s: {event['caption']}"
