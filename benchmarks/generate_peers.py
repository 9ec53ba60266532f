"""Other libraries' generation, in an environment of their own. Requests are JSON lines.

Each keeps `streams` prompts going, greedily, and saves for each its tokens and their times.
"""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil

CORES = len(psutil.Process().cpu_affinity())
CONTEXT = 2304


class Reply:
    def __init__(self, prompt: list[int], count: int) -> None:
        self.prompt, self.count, self.ids, self.times = prompt, count, [], [time.perf_counter()]

    def add(self, ids: list[int]) -> None:
        self.ids += ids
        self.times += [time.perf_counter()] * len(ids)


class GenAI:
    """openvino-genai's continuous batching, on optimum-intel's 8-bit export."""

    def __init__(self, source: Path, work: Path, precision: str, lookup: int, reuse: bool) -> None:
        import openvino_genai as genai

        if not (folder := work / "openvino").exists():
            self._export(source, folder)
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size, scheduling.enable_prefix_caching = 1, reuse
        properties = {"INFERENCE_PRECISION_HINT": precision}
        properties |= {"prompt_lookup": True} if lookup else {}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
        self._options = {"num_assistant_tokens": lookup, "max_ngram_size": 3} if lookup else {}
        self._handles, self._requests = {}, 0

    @staticmethod
    def _export(source: Path, folder: Path) -> None:
        import subprocess

        command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        subprocess.run([*command, "--model", source, *options, folder], check=True, stdout=2)

    def step(self, replies: list[Reply]) -> None:
        import openvino
        import openvino_genai as genai

        self._handles = {r: self._handles.get(r) for r in replies}
        for reply in replies:
            if self._handles[reply] is None:
                self._requests += 1
                config = genai.GenerationConfig(
                    max_new_tokens=reply.count, ignore_eos=True, **self._options
                )
                ids = openvino.Tensor(np.array([reply.prompt]))
                self._handles[reply] = self._pipeline.add_request(self._requests, ids, config)
        self._pipeline.step()
        for reply, handle in self._handles.items():
            while handle.can_read():
                for output in handle.read().values():
                    reply.add(output.generated_ids)


class LlamaCpp:
    """llama.cpp's batched decoding in Q8_0. As in its server, a slot keeps its last prompt."""

    def __init__(self, source: Path, work: Path, slots: int) -> None:
        import llama_cpp as llama

        if not (file := work / "model.gguf").exists():
            _write_gguf(source, file)
        llama.llama_backend_init()
        llama.set_verbose(False)
        self._llama = llama
        model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = CONTEXT * slots, slots
        settings.n_batch = CONTEXT * slots
        settings.n_threads = settings.n_threads_batch = CORES
        self._context = llama.llama_init_from_model(model, settings)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(CONTEXT * slots, 0, 1)
        self._owners, self._prompts = [None] * slots, [[]] * slots

    def step(self, replies: list[Reply]) -> None:
        llama, batch, rows = self._llama, self._batch, {}
        batch.n_tokens = 0
        self._owners = [owner if owner in replies else None for owner in self._owners]
        past = {reply: self._past(reply) for reply in replies}
        for slot, reply in enumerate(self._owners):
            if reply:
                ids = reply.prompt + reply.ids
                for position in range(past[reply], len(ids)):
                    row = rows[reply] = batch.n_tokens
                    batch.token[row], batch.pos[row] = ids[position], position
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot
                    batch.logits[row], batch.n_tokens = position == len(ids) - 1, row + 1
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp refused a batch.")
        for reply, row in rows.items():
            logits = llama.llama_get_logits_ith(self._context, row)
            reply.add([int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())])

    def _past(self, reply: Reply) -> int:
        """How many of its tokens its slot holds. A new one is given a slot."""
        if reply.ids:
            return len(reply.prompt) + len(reply.ids) - 1
        slot = self._owners.index(None)
        pairs = zip(self._prompts[slot], reply.prompt[:-1], strict=False)
        shared = int(np.cumprod([old == new for old, new in pairs]).sum())
        self._llama.llama_memory_seq_rm(
            self._llama.llama_get_memory(self._context), slot, shared, -1
        )
        self._owners[slot], self._prompts[slot] = reply, reply.prompt
        return shared


def _write_gguf(source: Path, file: Path) -> None:
    """Of a Llama checkpoint with SmolLM2's kind of tokenizer."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    writer, layers = gguf.GGUFWriter(file, "llama"), config["num_hidden_layers"]
    size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, tensor in load_file(source / "model.safetensors").items():
        array, own = tensor.float().numpy(), names.get_name(name, (".weight",))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns adjacent channels
            array = (
                array.reshape(-1, 2, size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        if array.ndim == 1:
            writer.add_tensor(own, array)
        else:
            writer.add_tensor(own, gguf.quantize(array, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Transformers:
    """`generate` on padded batches, each of which runs until its longest reply is done."""

    def __init__(self, source: Path, work: Path, precision: str) -> None:
        import transformers

        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=precision)

    def step(self, replies: list[Reply]) -> None:
        import torch

        longest, count = max(len(r.prompt) for r in replies), max(r.count for r in replies)
        ids = torch.tensor([[-1] * (longest - len(r.prompt)) + r.prompt for r in replies])
        self._replies = replies
        self._model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            max_new_tokens=count,
            eos_token_id=None,
            do_sample=False,
            streamer=self,
        )

    def put(self, tokens) -> None:
        for reply, token in zip(self._replies, tokens.tolist(), strict=True):
            if tokens.ndim == 1 and len(reply.ids) < reply.count:  # the prompts come first
                reply.add([token])

    def end(self) -> None:
        pass


def _serve(library, items: list, streams: int) -> list[Reply]:
    replies = []
    while True:
        active = [reply for reply in replies if len(reply.ids) < reply.count]
        new = [Reply(i["ids"], i["count"]) for i in items[len(replies) :][: streams - len(active)]]
        if not active + new:
            return replies
        replies += new
        library.step(active + new)


def main() -> None:
    os.environ["CI"] = "true"  # turns the telemetry of OpenVINO's tools off
    source, work = map(Path, sys.argv[1:])
    answers, sys.stdout = sys.stdout, sys.stderr
    kinds = {"openvino-genai": GenAI, "llama.cpp": LlamaCpp, "transformers": Transformers}
    load = cache(lambda library, **settings: kinds[library](source, work, **settings))
    for line in sys.stdin:
        request = json.loads(line)
        items, streams = request.pop("items"), request.pop("streams")
        library = load(**request)
        start = time.perf_counter()
        replies = _serve(library, items, streams)
        seconds = time.perf_counter() - start
        rows = np.zeros((len(items), 2 + max(reply.count for reply in replies)))
        for row, reply in zip(rows, replies, strict=True):
            sent, first, last = reply.times[0], reply.times[1], reply.times[-1]
            row[: 2 + reply.count] = first - sent, last - first, *reply.ids[: reply.count]
        np.save(work / "answers.npy", rows)
        print(seconds, file=answers, flush=True)


if __name__ == "__main__":
    main()
