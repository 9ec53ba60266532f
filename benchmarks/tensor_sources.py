"""The `tensor` benchmark's models and photographs. As a script, it saves the Paddle model."""

import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

INPUT = "x"
# Of those that scikit-image ships, all in the public domain or under CC0.
_PHOTOS = (
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png "
    "hubble_deep_field.jpg ihc.png retina.jpg rocket.jpg"
)


def crops(folder: Path, count: int, seed: int) -> list[Image.Image]:
    rng = random.Random(seed)
    photos = [Image.open(folder / name).convert("RGB") for name in _PHOTOS.split()]
    found = []
    for photo in rng.choices(photos, k=count):
        side = int(min(photo.size) * rng.uniform(0.4, 1))
        left, top = (rng.randint(0, size - side) for size in photo.size)
        found.append(photo.crop((left, top, left + side, top + side)))
    return found


def prepared(hub_id: str, images: list[Image.Image]) -> np.ndarray:
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.AutoImageProcessor.from_pretrained(hub_id)
    return processor(images, return_tensors="np")["pixel_values"]


def export(hub_id: str, file: Path) -> None:
    """As a user would, with PyTorch's exporter at its defaults."""
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(hub_id).eval()
    batch = ({0: torch.export.Dim("batch")},)
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(
        model, example, file, input_names=[INPUT], dynamic_shapes=batch, verbose=False
    )


def _save_mobilenet(samples: Path, folder: Path) -> None:
    """Random weights, with batch norms fitted to the samples so that the answers vary."""
    import paddle

    paddle.seed(0)
    model = paddle.vision.models.mobilenet_v3_large()
    with paddle.no_grad():
        for layer in model.sublayers():
            if hasattr(layer, "_momentum"):
                layer._momentum = 0.0
        model(paddle.to_tensor(np.load(samples)[:32]))
    model.eval()
    spec = paddle.static.InputSpec([None, 3, 224, 224], "float32", INPUT)
    paddle.jit.save(model, str(folder / "inference"), [spec])


if __name__ == "__main__":
    _save_mobilenet(*map(Path, sys.argv[1:]))
