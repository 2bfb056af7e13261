"""The builder's own process. `engine.build_engine` starts it."""

import json
import sys
from pathlib import Path
from typing import Any

from capkit_export.engine import BuildJob
from capkit_export.tensorrt_api import TensorRT, TensorRTError


def _add_profile(trt: TensorRT, builder: Any, network: Any, config: Any, max_batch: int) -> None:
    profile = trt.require(builder.create_optimization_profile(), "create a profile")
    for tensor in map(network.get_input, range(network.num_inputs)):
        one, most = ((batch, *tuple(tensor.shape)[1:]) for batch in (1, max_batch))
        profile.set_shape(tensor.name, one, one, most)
    trt.require(config.add_optimization_profile(profile) >= 0, f"accept batches of 1 to {max_batch}")


def _aim_at(trt: TensorRT, config: Any, capability: int) -> None:
    if (target := getattr(trt.api.ComputeCapability, f"SM{capability}", None)) is None:
        known = [name.lower() for name in trt.api.ComputeCapability.__members__ if name.startswith("SM")]
        raise TensorRTError(f"TensorRT-RTX builds for {', '.join(known)}, and not for sm{capability}.")
    config.num_compute_capabilities = 1
    trt.require(config.set_compute_capability(target, 0), f"build for sm{capability}")


def build(job: BuildJob) -> None:
    trt = TensorRT(job.library)
    api = trt.api
    builder = trt.require(api.Builder(trt.logger), "start its builder")
    # Version 11 takes precision from the graph alone. This flag makes version 10 do the same.
    flags = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = trt.require(builder.create_network(flags), "create a network")
    parser = trt.require(api.OnnxParser(network, trt.logger), "create a parser")  # it owns the weights until the end
    if not parser.parse_from_file(job.graph):
        trt.messages += [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise trt.error(f"parse {Path(job.graph).name}")
    config = trt.require(builder.create_builder_config(), "create a builder configuration")
    _add_profile(trt, builder, network, config, job.max_batch)
    if job.capability:
        _aim_at(trt, config, job.capability)
    plan = trt.require(builder.build_serialized_network(network, config), "build an engine")
    Path(job.engine).write_bytes(plan)


if __name__ == "__main__":
    try:
        build(BuildJob(**json.loads(sys.argv[1])))
    except TensorRTError as error:
        sys.exit(str(error))
