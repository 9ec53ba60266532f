"""The usual hand-written Triton model: tokenise a dynamic batch, pad it, run a stock export."""

import json
import sys
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        settings = json.loads(Path(args["model_repository"], "settings.json").read_bytes())
        sys.path.append(settings.pop("benchmarks"))
        from peers import Stock

        self.stock = Stock(Path(settings.pop("folder")), streams=1, **settings)

    def execute(self, requests):
        texts = [request.inputs()[0].as_numpy()[0, 0].decode() for request in requests]
        vectors = self.stock.padded_batch(self.stock.tokenizer.encode_batch_fast(texts))
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("embeddings", np.array([vector]))])
            for vector in vectors
        ]
