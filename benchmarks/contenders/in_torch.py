"""The ViTs of transformers and timm, eager and compiled, with fused attention and fused AdamW."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from contenders.protocol import CLASSES, Case, Entry, serve


def from_transformers(case: Case) -> Entry:
    import transformers

    if case.tokens:
        base = transformers.BertConfig()
        base._attn_implementation = "sdpa"
        bert = transformers.BertForSequenceClassification(base)
        return _entry(case, bert, lambda ids: bert(input_ids=ids, attention_mask=ids > 0).logits)
    if case.frames:
        divided = transformers.TimesformerConfig(num_frames=case.frames, image_size=case.resolution)
        divided.num_labels = CLASSES
        timesformer = transformers.TimesformerForVideoClassification(divided)
        return _entry(case, timesformer, lambda clips: timesformer(pixel_values=clips).logits)
    if case.peer:
        small = transformers.PvtConfig(num_labels=CLASSES, depths=[3, 4, 6, 3])
        return _in_both_layouts(case, transformers.PvtForImageClassification(small))
    if case.size == "mae":
        mae = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(norm_pix_loss=True))
        return _entry(case, mae, lambda images: mae(pixel_values=images).loss)
    if case.size == "detr":
        settings: Any = dict(num_labels=80, auxiliary_loss=case.work == "training")
        detr = transformers.DetrForObjectDetection(transformers.DetrConfig(**settings))
        own = dict(boxes=torch.tensor(case.boxes), class_labels=torch.ones(len(case.boxes)).long())
        labels = [own] * case.batch if case.work == "training" else None
        return _in_both_layouts(case, detr, lambda model, images: model(images, labels=labels)[0])
    if case.size == "siglip":
        tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
        return _entry(case, tower, lambda images: tower(pixel_values=images).pooler_output)
    if case.size == "swin":
        tiny = transformers.SwinConfig()
        tiny.num_labels = CLASSES
        swin = transformers.SwinForImageClassification(tiny)
        return _entry(case, swin, lambda images: swin(pixel_values=images).logits)
    width, depth, heads = case.dimensions
    config = transformers.ViTConfig(
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        image_size=case.resolution,
    )
    config.num_labels, config._attn_implementation = CLASSES, "sdpa"
    model = transformers.ViTForImageClassification(config)
    return _entry(case, model, lambda images: model(pixel_values=images).logits)


def from_timm(case: Case) -> Entry:
    import timm

    if case.peer:
        return _in_both_layouts(case, timm.create_model(case.peer, num_classes=CLASSES))
    size = dict(ti="tiny", s="small", b="base", l="large")[case.size]
    model = timm.create_model(
        f"vit_{size}_patch16_224", img_size=case.resolution, num_classes=CLASSES
    )
    return _entry(case, model, model)


def _in_both_layouts(case: Case, model: Any, call: Any = operator.call) -> Entry:
    def eager(layout: torch.memory_format) -> Callable[[int], object]:
        own = copy.deepcopy(model).to(memory_format=layout)

        def forward(images: Any) -> Any:
            output = call(own, images.contiguous(memory_format=layout))
            return getattr(output, "logits", output)

        return _entry(case, own, forward).modes["eager"]

    layouts = dict(eager=torch.contiguous_format, channels_last=torch.channels_last)
    return Entry(case.dtype, {name: eager(x) for name, x in layouts.items()}, lambda: None)


def _entry(case: Case, model: Any, forward: Callable[[Any], Any]) -> Entry:
    """In bfloat16, inference has the weights in that type, and training has autocast."""
    device = "cpu" if case.platform == "cpu" else "cuda"
    trains, dtype = case.work == "training", getattr(torch, case.dtype)
    stored = torch.float32 if trains else dtype
    model.to(device, stored).train(trains)
    images = torch.randn(*case.leading, 3, case.resolution, case.resolution).to(device, stored)
    images = torch.tensor(case.ids, device=device) if case.tokens else images
    labels = torch.randint(CLASSES, (case.batch,), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True) if trains else None

    def run(forward: Callable[[Any], Any], repeats: int) -> None:
        for _ in range(repeats):
            if optimizer is None:
                with torch.inference_mode():
                    forward(images)
                continue
            with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                output = forward(images)  # Logits, or the model's own loss.
                loss = torch.nn.functional.cross_entropy(output, labels) if output.ndim else output
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    modes = {"eager": forward, "compiled": torch.compile(forward)}
    return Entry(
        case.dtype,
        {name: functools.partial(run, each) for name, each in modes.items()},
        lambda: torch.cuda.max_memory_allocated() if device == "cuda" else None,
    )


def matmul(case: Case) -> Entry:
    """As `in_jax.matmul`. The machine's rate is the better of the two."""
    device, width = "cpu" if case.platform == "cpu" else "cuda", case.dimensions[0]
    shapes = (case.batch, width), (width, 4 * width), (4 * width, width)
    x, up, down = (torch.randn(s).to(device, getattr(torch, case.dtype)) for s in shapes)

    def run(repeats: int) -> None:
        for _ in range(repeats):
            y = x @ up @ down
        y[0, 0].item()

    return Entry(case.dtype, {"eager": run}, lambda: None)


if __name__ == "__main__":
    serve({"transformers": from_transformers, "timm": from_timm, "matmul": matmul})
