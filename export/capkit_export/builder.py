"""The builder's own process. `engine.build_engine` starts it."""

import json
import sys
from pathlib import Path
from typing import Any

from capkit_export.engine import BuildJob, profiles
from capkit_export.tensorrt_api import TensorRT, TensorRTError, open_tensorrt, read_cache, write_cache


def _add_profiles(trt: TensorRT, builder: Any, network: Any, config: Any, max_batch: int) -> None:
    for batches in profiles(max_batch):
        profile = trt.require(builder.create_optimization_profile(), "create a profile")
        for index in range(network.num_inputs):
            tensor = trt.require(network.get_input(index), "list the graph's inputs")
            profile.set_shape(tensor.name, *((batch, *tuple(tensor.shape)[1:]) for batch in batches))
        trt.require(config.add_optimization_profile(profile) >= 0, f"accept batches of {batches[0]} to {batches[2]}")


def _aim_at(trt: TensorRT, config: Any, capability: int) -> None:
    if (target := getattr(trt.api.ComputeCapability, f"SM{capability}", None)) is None:
        known = [name.lower() for name in trt.api.ComputeCapability.__members__ if name.startswith("SM")]
        raise TensorRTError(f"TensorRT-RTX builds for {', '.join(known)}, and not for sm{capability}.")
    config.num_compute_capabilities = 1
    trt.require(config.set_compute_capability(target, 0), f"build for sm{capability}")


def _attach_timings(trt: TensorRT, config: Any, path: Path) -> Any:
    """The cache must outlive the build. A stored one that is refused only costs time."""
    stored = config.create_timing_cache(read_cache(path))
    if stored is not None and config.set_timing_cache(stored, False):
        return stored
    empty = trt.require(config.create_timing_cache(b""), "create a timing cache")
    trt.require(config.set_timing_cache(empty, False), "use a timing cache")
    return empty


def build(job: BuildJob) -> None:
    trt = open_tensorrt(job.library)
    api = trt.api
    if job.plugins:
        from capkit_export.plugins.registry import register_plugins

        register_plugins(job.capability)
    builder = trt.require(api.Builder(trt.logger), "start its builder")
    # Version 11 takes precision from the graph alone. This flag makes version 10 do the same.
    flags = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = trt.require(builder.create_network(flags), "create a network")
    parser = trt.require(api.OnnxParser(network, trt.logger), "create a parser")  # it owns the weights until the end
    if not parser.parse_from_file(job.graph):
        trt.messages += [str(parser.get_error(index)) for index in range(parser.num_errors)]
        raise trt.error(f"parse {Path(job.graph).name}")
    config = trt.require(builder.create_builder_config(), "create a builder configuration")
    config.clear_flag(api.BuilderFlag.TF32)  # float32 in a graph is there because it is needed
    _add_profiles(trt, builder, network, config, job.max_batch)
    if trt.is_rtx:
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its engines cannot be captured
        _aim_at(trt, config, job.capability)
    cache = Path(job.timing_cache) if job.timing_cache and not trt.is_rtx else None  # RTX times nothing
    timings = _attach_timings(trt, config, cache) if cache else None
    plan = trt.require(builder.build_serialized_network(network, config), "build an engine")
    Path(job.engine).write_bytes(plan)
    if cache and timings is not None:
        write_cache(cache, trt.require(timings.serialize(), "save its timings"))


if __name__ == "__main__":
    try:
        build(BuildJob(**json.loads(sys.argv[1])))
    except TensorRTError as error:
        sys.exit(str(error))
