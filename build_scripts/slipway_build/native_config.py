"""The config of a graph that one of Triton's own backends runs."""

from typing import Any

from tritonclient.grpc import model_config_pb2

from slipway.shapes import Profile
from slipway_backend.cores import Threads
from slipway_backend.engines import ENGINES
from slipway_backend.manifest import Deployment, NativeGraph

# tritonclient ships no types for its protobuf messages.
Config = Any


def make(deployment: Deployment, role: str) -> Config:
    """All but its tensors and its version."""
    graph, native = deployment.native[role], ENGINES[deployment.engine].native
    assert native
    config = model_config_pb2.ModelConfig(
        backend=deployment.engine,
        platform=native[0],
        default_model_filename=native[1],
        max_batch_size=graph.max_rows,
    )
    # Only this scheduler has a bounded queue. With max_batch_size 0 it joins no requests, and with
    # no queue delay a lone request does not wait for company.
    config.dynamic_batching.default_queue_policy.max_queue_size = graph.queue_requests
    threads = deployment.threads
    group = config.instance_group.add(kind="KIND_CPU", count=threads.streams)
    if deployment.gpu is not None:
        group.kind = group.KIND_GPU
        group.gpus.append(deployment.gpu)
    if deployment.engine == "tensorrt":
        # Unlisted, only the first would be used.
        group.profile.extend(map(str, range(len(graph.profiles))))
        _set_tensorrt(config, graph)
    else:
        _set_onnxruntime(config, threads, on_gpu=deployment.gpu is not None)
    if graph.takes_zeros:
        # ONNX Runtime has no profiles, and would keep the memory that the widest one took.
        profiles = graph.profiles if deployment.engine == "tensorrt" else graph.profiles[:1]
        for index, profile in enumerate(profiles):
            _add_warm_up(config, f"profile {index}", graph, profile)
    return config


def _set_tensorrt(config: Config, graph: NativeGraph) -> None:
    # Each profile has a context, and by default each context takes the widest profile's memory.
    config.parameters["execution_context_allocation_strategy"].string_value = "ON_PROFILE_CHANGE"
    # A CUDA graph replays one shape, and the backend looks for one by the batch size.
    is_fixed = all(-1 not in spec.dims[1:] for spec in graph.inputs + graph.outputs)
    if graph.max_rows and is_fixed:
        config.optimization.cuda.graphs = True
        powers = (1 << exponent for exponent in range(graph.max_rows.bit_length()))
        for rows in sorted({*powers, graph.max_rows}):
            config.optimization.cuda.graph_spec.add(batch_size=rows)


def _set_onnxruntime(config: Config, threads: Threads, on_gpu: bool) -> None:
    """As slipway_backend.engines.onnxruntime sets the session that passed the gate."""
    config.parameters["intra_op_thread_count"].string_value = str(threads.per_stream)
    if on_gpu:
        config.parameters["cudnn_conv_algo_search"].string_value = "1"  # heuristic
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        accelerators.add(name="cuda").parameters["use_tf32"] = "0"


def _add_warm_up(config: Config, name: str, graph: NativeGraph, profile: Profile) -> None:
    rows = profile[graph.inputs[0].name].opt[0] if graph.max_rows else 1
    sample = config.model_warmup.add(name=name, batch_size=rows)
    for spec in graph.inputs:
        zeros = sample.inputs[spec.name]
        zeros.data_type = model_config_pb2.DataType.Value(f"TYPE_{spec.datatype}")
        zeros.dims.extend(profile[spec.name].opt[1 if graph.max_rows else 0 :])
        zeros.zero_data = True
