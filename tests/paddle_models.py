"""Small Paddle inference models, saved by Paddle in a child process, with its eager answers.

| Kind | Inputs | Outputs |
|---|---|---|
| `conv` | x FP32 [-1,3,-1,-1]; has an inference.yml | [-1,5] |
| `old` | The same network and weights as a `.pdmodel` | |
| `pair` | ids INT64 [-1,-1] below 50; features FP32 [-1,4] | [-1,3] and INT64 [-1] |
| `scalar` | x FP32 [-1,4]; gain FP32 []; keep BOOL [-1,4]; has no weights | [-1,4] and [] |
| `upsampling` | x FP32 [-1,3,-1,-1]; oneDNN cannot run it in Paddle 3.3 | [-1,4,-1,-1] |
| `norms` | x FP32 [-1,4]; operators that Paddle 3.3 gives double attributes | [-1,4] each |
| `unconvertible` | x FP32 [-1,4]; paddle2onnx lacks its `lgamma` | [-1,4] |
"""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SETTINGS = """\
Global:
  model_name: tiny
Hpi:
  backend_configs:
    paddle_infer:
      trt_dynamic_shapes: &id001
        x:
        - [1, 3, 8, 8]
        - [2, 3, 16, 16]
        - [4, 3, 32, 48]
    tensorrt:
      dynamic_shapes: *id001
PreProcess:
  transform_ops:
  - NormalizeImage:
      scale: 1./255.
  - ToCHWImage: null
"""
SEEDS = (0, 1)


@dataclass(frozen=True)
class Saved:
    folder: Path
    program: Path
    # Inputs by name, and the outputs in order. Paddle names outputs as it saves.
    cases: list[tuple[dict[str, np.ndarray], list[np.ndarray]]]


def save(folder, kind="conv", seed=0):
    """Write a model into `folder`. Another of SEEDS changes only the weights' values."""
    folder, made = Path(folder), Path(_made().name)
    shutil.copytree(made / f"{kind}-{seed}", folder, dirs_exist_ok=True)
    program = folder / ("inference.pdmodel" if kind == "old" else "inference.json")
    return Saved(folder, program, pickle.loads((made / f"{kind}-{seed}.cases").read_bytes()))


@functools.cache
def _made():
    """One child makes them all, since importing Paddle takes longer than saving."""
    made = tempfile.TemporaryDirectory(prefix="paddle-models-")
    env = {**os.environ, "HOME": made.name}
    done = subprocess.run([sys.executable, __file__, made.name], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return made


def _make_all(root):
    import paddle
    from paddle import nn
    from paddle.static import InputSpec

    class Conv(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 8, 3, 2)
            )
            self.head = nn.Linear(8, 5)

        def forward(self, x):
            return self.head(self.body(x).mean(axis=[2, 3]))

    class Pair(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(50, 4)
            self.head = nn.Linear(4, 3)

        def forward(self, ids, features):
            return self.head(self.words(ids).mean(axis=1) + features), ids.sum(axis=1)

    class Scalar(nn.Layer):
        def forward(self, x, gain, keep):
            return paddle.where(keep, x * gain, x), gain.exp()

    class Upsampling(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2D(3, 4, 1), nn.Upsample(scale_factor=2), nn.Conv2D(4, 4, 1))

    class Norms(nn.Layer):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4)
            self.layer = nn.LayerNorm(4, epsilon=0.001)
            self.group = nn.GroupNorm(2, 4, epsilon=0.25)

        def forward(self, x):
            x = self.head(x)
            grouped = self.group(x.unsqueeze([2, 3])).flatten(1)
            return self.layer(x), grouped, nn.functional.leaky_relu(x, 0.3)

    class Unconvertible(nn.Layer):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4)

        def forward(self, x):
            return paddle.lgamma(self.head(x).abs() + 1)

    rng = np.random.default_rng(0)

    def floats(*shape):
        return np.asarray(rng.normal(size=shape), np.float32)

    image = [InputSpec([None, 3, None, None], "float32", "x")]
    images = [{"x": floats(*shape)} for shape in [(1, 3, 8, 8), (3, 3, 17, 23), (4, 3, 32, 48)]]
    rows = InputSpec([None, 4], "float32", "x")
    kinds = {
        "conv": (Conv, image, images),
        "pair": (
            Pair,
            [InputSpec([None, None], "int64", "ids"), InputSpec([None, 4], "float32", "features")],
            [{"ids": rng.integers(50, size=(n, n + 4)), "features": floats(n, 4)} for n in (1, 3)],
        ),
        "scalar": (
            Scalar,
            [rows, InputSpec([], "float32", "gain"), InputSpec([None, 4], "bool", "keep")],
            [{"x": floats(n, 4), "gain": floats(), "keep": floats(n, 4) > 0} for n in (1, 3)],
        ),
        "upsampling": (Upsampling, image, images),
        "norms": (Norms, [rows], [{"x": floats(n, 4)} for n in (1, 3)]),
        "unconvertible": (Unconvertible, [rows], [{"x": floats(n, 4)} for n in (1, 3)]),
        "old": (Conv, image, images),
    }
    for kind, (network, specs, samples) in kinds.items():
        for seed in SEEDS:
            paddle.seed(seed)
            folder = root / f"{kind}-{seed}"
            # The guard gives each seed the same parameter names.
            with paddle.utils.unique_name.guard():
                model = network()
                model.eval()
                cases = []
                for inputs in samples:
                    outputs = model(*map(paddle.to_tensor, inputs.values()))
                    outputs = outputs if isinstance(outputs, tuple) else [outputs]
                    cases.append((inputs, [output.numpy() for output in outputs]))
                if kind == "old":
                    with paddle.pir_utils.DygraphOldIrGuard():
                        paddle.jit.save(model, str(folder / "inference"), specs)
                else:
                    paddle.jit.save(model, str(folder / "inference"), specs)
            if seed:  # Paddle numbers layers as it meets them, which would be a second difference
                for program in (root / f"{kind}-0").glob("inference.json"):
                    shutil.copy(program, folder)
            folder.with_suffix(".cases").write_bytes(pickle.dumps(cases))
            if network is Conv:
                (folder / "inference.yml").write_text(SETTINGS)


if __name__ == "__main__":
    _make_all(Path(sys.argv[1]))
