"""The README and the pages: their links, their commands and their Python."""

import argparse
import contextlib
import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from bert_helpers import phrases, random_bert, write_table, write_topics
from box_helpers import tiny, write_coco
from helpers import ROOT, SMALL, SMALL_FAMILIES, random_net, write_class_folders, write_image
from PIL import Image
from pretraining_helpers import TEXT, VIT, write_captions
from scene_helpers import write_davis, write_events, write_panoptic, write_poses
from sound_helpers import tone, write_sound
from text_helpers import toy_pairs, write_split
from video_helpers import write_video

import seq2seq
import seq2seq.main
import vit_jax
import vit_jax.main
from vit_jax.commands import program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {"vit-jax": vit_jax.main, "seq2seq": seq2seq.main}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    """Each one's program, its arguments, and what is piped into it."""
    for line in re.split(r"\n|&&", block.replace("\\\n", "")):
        piped, _, line = line.replace("python -m vit_jax.main", "vit-jax").rpartition(" | ")
        words = shlex.split(line, comments=True)
        if words and words[0] in PROGRAMS and not any("[--" in word for word in words):
            yield PROGRAMS[words[0]], words[1:], "".join(shlex.split(piped)[1:])


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_scripts_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    for script in re.findall(r"(?:benchmarks|scripts)/\w+\.\w+", page.read_text()):
        assert (ROOT / script).exists()
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


@each_page
def test_every_command_parses_and_its_config_loads(page):
    for kind, block in blocks(page):
        if kind == "python":
            compile(block, page.name, "exec")
            continue
        for module, words, _ in commands(block):
            args = program.parse(
                argparse.ArgumentParser(module.__package__), module.COMMANDS, words
            )
            if getattr(args, "config", None) and not args.config.endswith((".py", ".json")):
                vit_jax.load_config(args.config, **args.overrides)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Small stand-ins for all that the pages name. A folder takes a hub name's place."""
    with contextlib.chdir(root := tmp_path_factory.mktemp("manual")):
        vit = random_net("vit", 224, **SMALL | dict(patch_size=16, depth=3))
        for name in ("google/vit-base-patch16-224", "facebook/dinov2-small"):
            vit_jax.export(vit, name, "transformers")
        resnet = random_net("resnet", 32, **SMALL_FAMILIES["resnet"])
        vit_jax.export(resnet, "microsoft/resnet-50", "transformers")
        seq2seq.export(
            random_bert(None, max_positions=128), "google-bert/bert-base-uncased", "transformers"
        )
        write_class_folders(Path("flowers"), dict(red=8, blue=8))
        for n in range(10):
            write_image(Path(f"photos/{n}.png"), seed=1000 + n)
        for name in ("photo.jpg", "street.jpg"):
            write_image(Path(name))
        Path("multi30k").mkdir()
        write_split(
            write_split(Path("multi30k"), "train", toy_pairs(150, 0)), "val", toy_pairs(4, 1)
        )
        write_table(Path("reviews.tsv"), ("text", "label"), phrases(60, 0))
        Path("books").mkdir()
        write_topics(Path("books/one.txt"))
        Path("camvid/masks").mkdir(parents=True)
        for n in range(6):
            write_image(Path(f"camvid/images/{n}.png"), seed=n)
            Image.fromarray(np.eye(14, 20, dtype=np.uint8)).save(f"camvid/masks/{n}.png")
        examples = [f"{label}/{n}" for label in "ab" for n in range(3)]
        for n, name in enumerate(("clip", *(f"moves/{each}" for each in examples))):
            write_video(Path(f"{name}.mp4"), np.full((8, 16, 16, 3), 30 * n, np.uint8))
        for n, name in enumerate(("yes", *(f"words/{each}" for each in examples))):
            write_sound(Path(f"{name}.wav"), tone(440 + 20 * n, 0.2))
    return root


# In the order in which they build on each other. The other pages' commands need a pod's data.
RUN = ("README", "finetuning", "weights", "analysis", "translation", "bert")
RUN += ("classification", "exploring", "leaks", "segmentation", "video", "perceiver", "experiments")
RUN_SLOWLY = ("pretraining", "captions", "detection", "masks", "pose", "captioning", "multitask")
RUN_SLOWLY += ("restoration", "generation", "compression")
STAND_INS = dict(masks=dict(people=write_coco, scenes=write_panoptic, davis=write_davis))
STAND_INS |= dict(pose=dict(hands=write_poses), captioning=dict(activities=write_events))


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [*RUN, *(pytest.param(x, marks=pytest.mark.slow) for x in RUN_SLOWLY)]
)
def test_a_page_runs_as_it_is_written_but_for_two_steps(name, home, monkeypatch):
    monkeypatch.chdir(home)
    if (
        name in ("captions", "captioning", "multitask", "generation")
        and not Path("captioned").exists()
    ):
        write_captions(Path("captioned"))
    for folder, write in STAND_INS.get(name, {}).items():
        write(Path(folder))
    if name == "compression":  # The student has 12 heads.
        bert = random_bert(None, max_positions=128, width=24, heads=12)
        seq2seq.export(bert, "google-bert/bert-base-uncased", "transformers", overwrite=True)
    if name == "restoration":
        shutil.copytree("moves", "clips")
        Image.fromarray(np.eye(16, dtype=bool)).save("hole.png")
    if name == "captions":
        small = dict(dataset="captioned", model=VIT | TEXT, resolution=8)
        vit_jax.train("contrastive", "runs/stand-in", total_steps=1, **small)
        vit_jax.export("runs/stand-in", "google/siglip-base-patch16-224")
        seq2seq.export(random_bert(None), "sentence-transformers/all-MiniLM-L6-v2", "transformers")
    if name in ("detection", "masks", "multitask") and not Path("bccd").exists():
        model, options = tiny("detr")
        small = dict(dataset=write_coco(Path("bccd")), model={"name": model, **options})
        vit_jax.train("detect", "runs/detr", total_steps=1, resolution=64, **small)
        vit_jax.export("runs/detr", "facebook/detr-resnet-50", "transformers")
    (page,), scope, ran = (page for page in PAGES if page.stem == name), {}, 0
    for kind, block in blocks(page):
        if kind == "python":
            exec(block, scope)
            ran += 1
            continue
        for module, words, piped in commands(block):
            if words[0] != "plan":  # The tests of planning have the compiler's part.
                monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
                short = ["--config.total_steps=2"] * (words[0] in ("train", "sweep"))
                if "--config=multitask:unit" in words:  # The sizes of the stand-in's decoder.
                    sizes = dict(width=16, depth=2, heads=2, mlp_dim=16).items()
                    short += (f"--config.tasks.texts.model.decoder_{k}={x}" for k, x in sizes)
                words = [word.replace("=daisy", "=red") for word in words]
                assert module.main(words + short) == 0
                ran += 1
    assert ran
