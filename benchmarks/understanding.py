"""Masks, tracks, poses, captions and several tasks at once. Each score has a trivial baseline.

python benchmarks/understanding.py masks PENN_FUDAN   # DETR's mask head, from the hub's DETR.
python benchmarks/understanding.py panoptic           # MaX-DeepLab on generated scenes.
python benchmarks/understanding.py davis DAVIS        # VisTR on each video's later frames.
python benchmarks/understanding.py crossing           # VisTR on generated discs that swap sides.
python benchmarks/understanding.py hands HANDS        # METRO on photos.
python benchmarks/understanding.py mesh               # METRO on a generated mesh.
python benchmarks/understanding.py lifting HANDS      # Hand-Transformer and HOT-Net.
python benchmarks/understanding.py captions FLICKR8K
python benchmarks/understanding.py events WEIZMANN    # Masked Transformer on joined clips.
python benchmarks/understanding.py unit FOLDER        # It holds bccd, flowers and sst2.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scenes
from detection import BACKBONE, DETR
from figures import Figure, at_least, run_named, timed_training

import vit_jax
from vit_jax.data.boxes import outlines
from vit_jax.tasks.captioning import scoring as caption_scores
from vit_jax.tasks.detection import scoring as box_scores
from vit_jax.tasks.detection.panoptic.quality import Segments, quality, tally
from vit_jax.tasks.detection.video import scoring as track_scores

BERT = "sentence-transformers/all-MiniLM-L6-v2"


def trained(recipe: str, workdir: Path, data: Path, **fields: Any) -> tuple[Any, Figure, Any, Any]:
    """The last scores, the time, the model, and the examples that it was scored on."""
    result, duration = timed_training("vit_jax", recipe, workdir, 20, dataset=data, **fields)
    net: Any = vit_jax.load(workdir)
    scores = {name.removeprefix("eval/"): x for name, x in result.items()}
    return scores, duration, net, net.open_data(data).split("val")


def baseline(name: str, score: float) -> Figure:
    return Figure(f"  {name}", f"{score:.3f}")


def masks(scratch: Path, data: Path) -> Iterator[Figure]:
    scores, duration, net, val = trained("detect:instances", scratch / "run", data, init=DETR)
    yield from (at_least("mask AP", scores["mask_ap"], 0.4), duration)
    net.score(scored := net.evaluator(val, None))
    for place, found in scored.found.items():
        filled = (
            outlines.pasted(np.ones((1, 1)), x, val.objects[place].size) for x in found["boxes"]
        )
        found["masks"] = [*map(outlines.as_run_lengths, filled)]
    compared = box_scores.compare(dict(enumerate(val.objects)), scored.found, "segm")
    yield baseline("its boxes, filled", box_scores.precisions(compared)["ap"])


def panoptic(scratch: Path) -> Iterator[Figure]:
    data, fields = scenes.panoptic(scratch / "data"), dict(init=BACKBONE, resolution=128)
    scores, duration, net, val = trained("detect:panoptic", scratch / "run", data, **fields)
    yield from (
        at_least("PQ", scores["pq"], 0.6),
        baseline("of things", scores["pq_things"]),
        duration,
    )
    truth = [*map(Segments.of, val.objects)]
    others = quality([*map(tally, truth[1:], truth)], net.labels, ())
    yield baseline("another scene's labels", others["pq"])


def _standing_still(val: Any) -> float:
    """The mean IoU of each object's true mask in the first frame, kept for all frames."""
    videos = dict(enumerate(val.objects))
    found = {
        n: [dict(index=0, score=1.0, masks=own[:1] * len(own)) for own in video.outlines]
        for n, video in videos.items()
    }
    return track_scores.score(videos, found, ["object"])["mean_iou"]


def davis(scratch: Path, data: Path) -> Iterator[Figure]:
    data = scenes.earlier_and_later(scratch / "data", data)
    scores, duration, _, val = trained("detect:video", scratch / "run", data, init=BACKBONE)
    yield from (at_least("mean IoU", scores["mean_iou"], 0.5), duration)
    yield baseline("the first true mask", _standing_still(val))


def crossing(scratch: Path) -> Iterator[Figure]:
    data, fields = scenes.crossing(scratch / "data"), {"resolution": 64, "model.clip_frames": 6}
    scores, duration, net, val = trained(
        "detect:video", scratch / "run", data, init=BACKBONE, **fields
    )
    yield from (Figure("mean IoU", f"{scores['mean_iou']:.3f}"), duration)
    kept = []
    for video in val.objects:
        (found,) = net.predict(Path(video.frames[0]).parent)
        for own in video.outlines:
            ends = [[x["masks"][0], x["masks"][-1]] for x in found["tracks"]]
            areas = (track_scores.shared_and_joint(x, [own[0], own[-1]]) for x in ends)
            kept.append(any((2 * x[:, 0] > x[:, 1]).all() for x in areas))
    yield at_least("followed from end to end", float(np.mean(kept)), 0.8)
    yield baseline("the first true mask, mean IoU", _standing_still(val))


def _halved(name: str, scores: Any) -> Figure:
    ours, trivial = scores["mpjpe"], scores["mean_pose_mpjpe"]
    return Figure(
        f"{name}, mm", f"{ours:.1f}; mean pose {trivial:.1f}", "half", ours <= trivial / 2
    )


def hands(scratch: Path, data: Path) -> Iterator[Figure]:
    scores, duration, *_ = trained("pose", scratch / "run", data, init=BACKBONE)
    yield from (_halved("METRO", scores), duration)


def mesh(scratch: Path) -> Iterator[Figure]:
    data = scenes.meshes(scratch / "data")
    fields = dict(init=BACKBONE, template=data / "sheet.obj", resolution=64, epochs=8)
    scores, duration, net, val = trained("pose", scratch / "run", data, **fields)
    mean = np.asarray(net.variables["reference"]["vertices"])
    trivial = 1000 * np.linalg.norm(val.stacked("vertices") - mean, axis=-1).mean()
    yield from (_halved("vertices", dict(mpjpe=scores["mpvpe"], mean_pose_mpjpe=trivial)), duration)


def lifting(scratch: Path, data: Path) -> Iterator[Figure]:
    data = scenes.from_hands(scratch / "data", data)
    for name, kind in (("HOT-Net", "keypoints"), ("Hand-Transformer", "points")):
        scores, duration, *_ = trained(f"pose:{kind}", scratch / kind, data)
        yield from (_halved(name, scores), duration)


def captions(scratch: Path, data: Path) -> Iterator[Figure]:
    scores, duration, net, val = trained("caption", scratch / "run", data, init=BACKBONE)
    photos, references = zip(*(val[n] for n in range(len(val))), strict=True)
    written = [each["caption"] for each in net.predict([*photos])]
    shifts = (written[n:] + written[:n] for n in range(1, 21))
    shuffled = float(np.mean([caption_scores.cider(x, references).mean() for x in shifts]))
    yield from (at_least("CIDEr", scores["cider"], 2 * shuffled), duration)
    yield from (baseline("given other photos", shuffled), Figure("BLEU", f"{scores['bleu']:.1f}"))


def events(scratch: Path, data: Path) -> Iterator[Figure]:
    data = scenes.joined(scratch / "data", data)
    scores, duration, net, val = trained("caption:events", scratch / "run", data, init=BACKBONE)
    named, thirds, counts = [], [], []
    for n in range(len(val)):
        video, (truth,) = val[n]
        found = net.predict(video)[0]["events"]
        spans = np.array([[x["start"], x["end"]] for x in found]).reshape(-1, 2) / 12.5
        same = np.array([x["caption"] for x in found], str)[:, None] == truth.sentences
        named += [*((caption_scores.overlaps(spans, truth.spans) >= 0.5) & same).any(0)]
        even = (np.arange(3)[:, None] + (0, 1)) / 3 * truth.duration
        thirds += [*(caption_scores.overlaps(even, truth.spans) >= 0.5).any(0)]
        counts.append((len(found), len(truth.spans)))
    yield from (at_least("found at IoU 0.5", scores["recall50"], 0.8), duration)
    yield baseline("by three equal parts", float(np.mean(thirds)))
    yield at_least("found and named", float(np.mean(named)), 0.8)
    yield Figure("events found, and true ones", "{} and {}".format(*np.sum(counts, 0)))


def unit(scratch: Path, data: Path) -> Iterator[Figure]:
    """Alone, a task has the same recipe and takes the same steps."""
    steps, metrics = 150, dict(boxes="ap50", images="accuracy", texts="accuracy")
    sources = dict(boxes=("bccd", DETR), images=("flowers", DETR), texts=("sst2", BERT))
    fields: dict[str, Any] = {"total_steps": steps, "tasks.boxes.resolution": "192x256"}
    fields |= {"tasks.images.batch": 8, "tasks.images.resolution": 96}
    fields |= {"tasks.texts.batch": 16, "tasks.texts.max_length": 32}
    for name, (folder, init) in sources.items():
        fields |= {f"tasks.{name}.dataset": data / folder, f"tasks.{name}.init": init}
    together, duration = timed_training("vit_jax", "multitask:unit", scratch / "all", 20, **fields)
    yield duration
    for name, metric in metrics.items():
        own = vit_jax.load_config("multitask:unit", **fields).tasks[name].to_dict()
        (file := scratch / f"{name}.json").write_text(json.dumps(own))
        alone, _ = timed_training("vit_jax", str(file), scratch / name, 20, total_steps=steps)
        yield at_least(
            f"{name}, {metric}", together[f"eval/{name}/{metric}"], alone[f"eval/{metric}"] - 0.05
        )
        yield baseline("alone", alone[f"eval/{metric}"])


if __name__ == "__main__":
    every = masks, panoptic, davis, crossing, hands, mesh, lifting, captions, events, unit
    sys.exit(run_named(__doc__, *every))
