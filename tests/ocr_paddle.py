"""Saves a made-up detector and recogniser as PaddleX does. Run as a script, with a folder.

The detector finds dark blobs. The recogniser names each step by its reddest or bluest ink, so a
wrong channel order or normalisation shows in the text.
"""

import sys
from pathlib import Path

import numpy as np

DET = """\
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - DetLabelEncode: null
  - DetResizeForTest: {resize_long: 960}
  - NormalizeImage: {mean: [1, 1, 1], order: hwc, scale: 1./255., std: [0.5, 0.5, 0.5]}
  - ToCHWImage: null
  - KeepKeys: {keep_keys: [image, shape]}
PostProcess: {name: DBPostProcess, thresh: 0.4, box_thresh: 0.6, unclip_ratio: 1.4}
"""
REC = """\
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: RGB}
  - MultiLabelEncode: {gtc_encode: NRTRLabelEncode}
  - RecResizeImg: {image_shape: [3, 32, 320]}
PostProcess:
  name: CTCLabelDecode
  character_dict: [红, '0', k]
"""


def main(folder):
    import paddle
    from paddle import nn
    from paddle.static import InputSpec

    def filled(layer, weights, bias):
        layer.weight.set_value(np.broadcast_to(weights, layer.weight.shape).astype("f4"))
        layer.bias.set_value(np.broadcast_to(bias, layer.bias.shape).astype("f4"))
        return layer

    class Recogniser(nn.Layer):
        def __init__(self):
            super().__init__()
            # Blank, red, blue, black and a space, from the mean of each channel.
            weights = [[0, 9, -9, -2, 0], [0, 0, 0, -2, 0], [0, -9, 9, -2, 0]]
            self.head = filled(nn.Linear(3, 5), 3 * np.array(weights), [0, -14, -14, 14, -9])

        def forward(self, x):
            steps = nn.functional.avg_pool2d(x, (32, 8)).squeeze(2).transpose([0, 2, 1])
            return nn.functional.softmax(self.head(steps), 2)

    uneven = np.array([[1.0, 0.9], [1.1, 1.0]])
    detector = nn.Sequential(
        filled(nn.Conv2D(3, 4, (4, 20), 4, (0, 8)), -1 / 240, 0),
        filled(nn.Conv2DTranspose(4, 4, 2, 2), uneven / 4, [0, 0.01, 0.02, 0.03]),
        nn.BatchNorm2D(4),
        nn.ReLU(),
        filled(nn.Conv2DTranspose(4, 1, 2, 2), 8 * uneven.T, -6),
        nn.Sigmoid(),
    )
    for role, model, height, settings in (
        ("det", detector, None, DET),
        ("rec", Recogniser(), 32, REC),
    ):
        model.eval()
        shape = InputSpec([None, 3, height, None], "float32", "x")
        paddle.jit.save(model, str(folder / role / "inference"), [shape])
        (folder / role / "inference.yml").write_text(settings, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
