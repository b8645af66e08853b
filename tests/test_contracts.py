"""The contract, over every registered task, family and head. A new one needs no line here,
unless it takes a new kind of data or has a new option for its size."""

import numpy as np
import pytest
from bert_helpers import phrases, write_table, write_topics
from box_helpers import TINY_HEAD, write_coco
from contract import SHORT, check_contract
from helpers import write_class_folders, write_image
from PIL import Image
from scene_helpers import write_davis, write_events, write_panoptic, write_poses
from sound_helpers import tone, write_sound
from text_helpers import toy_pairs, write_split
from video_helpers import write_video

import seq2seq
import vit_jax
from vit_jax.models.common import registry
from vit_jax.training.task import TASKS

# By the option's name, and for lists of numbers by its name with brackets.
TINY = dict(width=16, depth=1, heads=2, mlp_dim=16, patch_size=4, token_mlp_dim=6, window=2)
TINY |= dict(encoder_depth=1, decoder_depth=1, temporal_depth=1, hidden=8, groups=2, stem_width=4)
TINY |= dict(latents=4, cross_attends=1, bands=2, decoder_width=8, auxiliary_width=4)
TINY |= {"depths[]": (1, 1), "heads[]": (2, 4), "widths[]": (8, 16), "stem_depths[]": (1,)}
TINY |= {"reductions[]": (2, 1), "mlp_ratios[]": (1, 2), "kernel_sizes[]": (3, 3)}
TINY |= {"expansions[]": (1, 2), "shrinks[]": (1, 2)}
TINY |= dict(group_width=4, pool_width=8, head_width=4, conv_stages=1, experts=4)
TINY |= dict(token_width=8, word_width=4, colours=8, projector_width=8, key_width=4, joint_width=8)
TINY |= dict(decoder_heads=2, decoder_mlp_dim=8, text_width=8, text_depth=1, text_heads=2)
TINY |= dict(text_mlp_dim=8, text_length=6)
TINY |= TINY_HEAD | dict(decoder_depth=1)
TINY |= dict(path_depth=1, clip_frames=2, mesh_depth=1, mesh_heads=2) | {"mesh_widths[]": (8, 4)}
TINY |= dict(caption_width=8, caption_depth=1, caption_heads=2, caption_mlp_dim=8, event_depth=1)
TINY |= dict(video_frames=4, events=2)
TINY |= dict(features=4, head_kernel=3, texture_width=2, reference_margin=1, critic_width=8)
TINY |= dict(critic_depth=1, stage_depth=1, latent_width=4, code_width=4, codes=8)
TINY |= dict(noise_width=4, mlp_ratio=1) | {"splits[]": (1, 2)}
FIELDS = dict(batch=4, resolution=16, frames=2, vocab_size=80, max_length=16, points=16)
NAMES = [f"{label}/{n}" for label in "ab" for n in range(5)]


def images(root):
    return write_class_folders(root, dict(red=5, blue=5)), [root / "red/0.png"]


def photos_alone(root):
    for n in range(10):
        write_image(root / f"{n}.png", ("red", "blue")[n % 2], seed=n)
    return root, [root / "0.png"]


def captions(root):
    rows = [(f"{n}.png", f"a {('red', 'blue')[n % 2]} {word}") for n in range(10) for word in "xy"]
    write_table(root / "captions.tsv", ("file", "caption"), rows)
    return photos_alone(root)


def masks(root):
    (root / "masks").mkdir()
    for n in range(6):
        write_image(root / f"images/{n}.png", seed=n)
        Image.fromarray(np.eye(14, 20, dtype=np.uint8)).save(root / f"masks/{n}.png")
    return root, [root / "images/0.png"]


def boxes(root):
    return write_coco(root), [root / "val2017/s1_0.png"]


def segments(root):
    return write_panoptic(root), [root / "val2017/s1_0.png"]


def tracks(root):
    return write_davis(root), [root / "JPEGImages/480p/v0"]


def poses(root):
    return write_poses(root), [root / "evaluation/rgb/00000000.png"]


def poses_of_clouds(root):
    return write_poses(root), [root / "evaluation/points/0.npy"]


def poses_of_keypoints(root):
    return write_poses(root), [np.arange(26).reshape(13, 2)]


def events(root):
    return write_events(root), [root / "videos/v0.mp4"]


def videos(root):
    for n, name in enumerate(NAMES):
        write_video(root / f"{name}.mp4", np.full((4, 16, 16, 3), 20 * n, np.uint8))
    return root, [root / "a/0.mp4"]


def sounds(root):
    for n, name in enumerate(NAMES):
        write_sound(root / f"{name}.wav", tone(440 + 20 * n, 0.2))
    return root, [root / "a/0.wav"]


def clouds(root):
    for n, name in enumerate(NAMES):
        (root / name).parent.mkdir(exist_ok=True)
        np.save(root / f"{name}.npy", np.random.default_rng(n).normal(size=(20, 3)))
    return root, [root / "a/0.npy"]


def pairs(root):
    return write_split(write_split(root, "train", toy_pairs(60, 0)), "val", toy_pairs(4, 1)), [
        "dog"
    ]


def documents(root):
    for split in ("train", "val"):
        text = write_topics(root / f"{split}.txt").read_text().split("\n\n")
        ends = (
            f"{each} {' '.join(['ant' if split == 'val' else 'bee'] * n)} ."
            for n, each in enumerate(text, 1)
        )
        (root / f"{split}.txt").write_text("\n\n".join(ends))
    return root, ["ant [MASK] cow"]


def labelled_text(root):
    return write_table(root / "rows.tsv", ("text", "label"), phrases(60, 0)), ["ant bee"]


DATA = dict(classification=images, segmentation=masks, video=videos, audio_video=videos)
DATA |= dict(audio=sounds, points=clouds, translation=pairs)
DATA |= dict(masked_text=documents, text_classification=labelled_text)
DATA |= dict(mae=photos_alone, moco=photos_alone, igpt=images, image_text=captions)
DATA |= dict(noisy_student=images, meta_pseudo_labels=images)
DATA |= dict(detection=boxes, crop_finding=photos_alone)
DATA |= dict(panoptic=segments, tracking=tracks, captioning=captions, dense_captioning=events)
DATA |= dict(pose=poses, pose_from_points=poses_of_clouds, pose_from_keypoints=poses_of_keypoints)
DATA |= dict(restoration=photos_alone, reference_restoration=photos_alone, video_inpainting=videos)
DATA |= dict(vqgan=photos_alone, transgan=photos_alone, pixel_generation=images)
DATA |= dict(code_generation=images, text_to_image=captions)
# With the slow tests.
IN_TURN = ("moco", "igpt", "noisy_student", "meta_pseudo_labels", "crop_finding", "panoptic")
IN_TURN += ("tracking", "captioning", "dense_captioning", "pose", "pose_from_points")
IN_TURN += ("pose_from_keypoints", "restoration", "reference_restoration", "video_inpainting")
IN_TURN += ("vqgan", "transgan", "pixel_generation", "code_generation", "text_to_image")
PREDICTING = dict(image_text={"labels": ["red", "blue"]}, detection={"threshold": 0.0})
PREDICTING |= dict(crop_finding={"crop": np.zeros((5, 5, 3), np.uint8)})
PREDICTING |= dict(video_inpainting={"masks": np.eye(16, dtype=bool)})


def suits(task, spec):
    kind = task.input_format.kind if task.input_format else "text"
    return kind in spec.body.takes and spec.kind.gives in task.Predictor.reads


def systems():
    """Each task with its first model, and each class of model and each head with its first task."""
    seq2seq.list_models()  # Registers them.
    tasks = {k: v for k, v in TASKS.items() if v.__module__.startswith(("vit_jax.", "seq2seq."))}
    tasks = {k: v for k, v in tasks.items() if not v.has_members}  # See tasks/test_multitask.py.
    specs = list({spec.kind: spec for spec in reversed(registry.listed_specs())}.values())
    specs += [registry.find_model(head) for head in registry._heads]
    specs = [
        x for x in specs if x.body.takes and x.kind.__module__.startswith(("vit_jax.", "seq2seq."))
    ]
    specs.sort(key=lambda spec: spec.name == "bert_unit")  # The plain BERT comes first.
    found = {(name, next(x.name for x in specs if suits(task, x))) for name, task in tasks.items()}
    others = {(next(k for k, v in tasks.items() if suits(v, x)), x.name) for x in specs} - found
    waiting = {each for each in found if each[0] in IN_TURN}
    return [
        *(pytest.param(*each, marks=pytest.mark.long) for each in sorted(found - waiting)),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in sorted(others | waiting)),
    ]


def tiny_run(task, model, root):
    root.mkdir()
    dataset, inputs = DATA[task](root)
    config, defaults = TASKS[task].default_config(), registry.find_model(model).defaults
    keys = {name: name + "[]" * isinstance(value, tuple) for name, value in defaults.items()}
    options = {name: TINY[key] for name, key in keys.items() if key in TINY}
    fields = {name: value for name, value in FIELDS.items() if name in config}
    fields |= dict(dataset=dataset, model={"name": model, **options})
    if task == "noisy_student":
        teacher = root.with_name("teacher")
        vit_jax.train(TASKS["classification"].default_config(), teacher, **SHORT | fields)
        fields["teacher"] = {"source": teacher}
    if "adversarial" in config:
        fields["adversarial"] = 0.1
    if (spec := registry.find_model(model)).head and spec.body.gives == "reconstructions":
        fields["init"] = root.with_name("codes")
        first, own, _ = tiny_run("vqgan", "vqgan", root.with_name("photos"))
        vit_jax.train(first, fields["init"], **SHORT | own)
    if "unlabelled" in config:
        fields["unlabelled"] = photos_alone(root.with_name("more"))[0]
    return config, fields, inputs


@pytest.mark.parametrize(("task", "model"), systems())
def test_a_registered_system_keeps_the_contract(task, model, tmp_path):
    config, fields, inputs = tiny_run(task, model, tmp_path / "data")
    check_contract(config, fields, inputs, fields["dataset"], tmp_path, **PREDICTING.get(task, {}))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "model"), [each.values for each in systems()])
def test_it_keeps_the_contract_with_lora(task, model, tmp_path):
    config, fields, inputs = tiny_run(task, model, tmp_path / "data")
    vit_jax.train(config, tmp_path / "first", **SHORT | fields)
    fields |= dict(init=tmp_path / "first", lora=dict(rank=2))
    if task == "crop_finding":  # It freezes the backbone, which would leave nothing to adapt.
        fields["frozen"] = ()
    if TASKS[task].after_step is not vit_jax.Task.after_step:
        with pytest.raises(vit_jax.UserError, match="LoRA keeps the weights frozen"):
            vit_jax.train(config, tmp_path / "run", **SHORT | fields)
        return
    check_contract(config, fields, inputs, fields["dataset"], tmp_path, **PREDICTING.get(task, {}))
