"""How a video becomes a model's input: which frames, and which crops of them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Whole
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import spread
from vit_jax.data.media import VIDEOS, Media
from vit_jax.data.video.decoding import Video, VideoLike, open_video

CLIP_FIELDS = ("frames", "stride", "fps", "views")


@dataclasses.dataclass(frozen=True)
class Clips(Preprocessing):
    """Call it on a video file, a folder of frames or uint8 [T, H, W, C] for the central clip.

    Attributes:
      stride: a clip takes every so many frames; 0 spreads it over the whole video.
      fps: the rate at which `stride` counts frames; 0 for each video's own mean rate.
      views: "4x3" is four clips along the video, times three crops along its longer side.
    """

    kind: ClassVar[str] = "video"
    media: ClassVar[Media] = VIDEOS
    free_axes = "THW"

    frames: Count = 8
    stride: Whole = 0
    fps: Amount = 0.0
    views: str = "1x1"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", str(self.views)):
            raise UserError(f"views must look like 4x3 (clips x crops), not {self.views!r}.")

    @classmethod
    def of(cls, other: Any) -> Any:
        """An image model's frames get its treatment of an image, on the undistorted crop."""
        if (other.kind, cls.kind) != (Preprocessing.kind, Clips.kind):
            return super().of(other)
        return cls(**dataclasses.asdict(dataclasses.replace(other, crop_fraction=1.0)))

    @property
    def shape(self) -> Any:
        return (self.frames, *self.image_shape)

    def view(self, video: Any) -> np.ndarray:
        return self._cut(video, 1, 1)[0]

    def every_view(self, video: Any) -> np.ndarray:
        return self._cut(video, *self.view_counts)

    def view_at(
        self, video: VideoLike, place: float, treat: Callable[[ImageLike], np.ndarray]
    ) -> np.ndarray:
        """A clip of what `treat` makes of each frame."""
        with open_video(video, self.fps or 1) as opened:
            times = self.times(opened, place)
            return np.stack([treat(frame) for frame in opened.frames(times)])

    @property
    def view_counts(self) -> tuple[int, ...]:
        return tuple(map(int, self.views.split("x")))

    def _cut(self, video: VideoLike, clips: int, crops: int) -> np.ndarray:
        """uint8 [clips * crops, T, H, W, C], in one pass over the video."""
        views = np.empty((clips, crops, self.frames, *self.image_shape), np.uint8)
        with open_video(video, self.fps or 1) as opened:
            times = np.concatenate([self.times(opened, place) for place in spread(clips)])
            order = np.argsort(times, kind="stable")
            for index, frame in zip(order, opened.frames(times[order]), strict=True):
                picture, (clip, moment) = self.decode(frame), divmod(index, self.frames)
                boxes = (self.crop_box(*picture.size, place) for place in spread(crops))
                views[clip, :, moment] = [self.resize(picture, box) for box in boxes]
        return views.reshape(-1, self.frames, *self.image_shape)

    def times(self, video: Video, place: float) -> np.ndarray:
        """In seconds. `place` runs from 0 for the first clip to 1 for the last."""
        step = self.stride / (self.fps or video.rate) or video.duration / self.frames
        spare_frames = (video.duration - (self.frames - 1) * step) * video.rate - 1
        start = round(place * max(int(spare_frames + 1e-3), 0))
        # In the middle of a frame's time, so that rounded timestamps do not matter.
        return (start + 0.5) / video.rate + step * np.arange(self.frames)
