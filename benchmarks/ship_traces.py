"""Write the traces in `capkit/artifacts/traces` again, and remove those that nothing uses any more.

    python -m benchmarks.ship_traces [STAGE ...]

Run it after replacing the bundled model, or changing what its stages or a shipped tower compute. A change to the
passes that rewrite a trace needs none. With `extractor`, `encoder` or `step`, it traces only those stages, and any
trace that is missing.
"""

import sys
from collections.abc import Collection

from capkit.artifacts import shipped
from capkit.artifacts.graphs import example_of
from capkit.config import BUNDLED_MODEL
from capkit.extractors.build import new_extractor
from capkit.extractors.siglip2_fast import TOWER_READERS
from capkit.runtime.pipeline import Pipeline
from capkit.runtime.stages import StageModules
from capkit_export.onnx_graph.tracing import trace


def main(stages: Collection[str]) -> None:
    towers = [Pipeline(new_extractor(name)[0]) for name in TOWER_READERS]
    unused = set(shipped.TRACES_FOLDER.glob("*.onnx.xz"))
    for pipeline in (Pipeline(None, BUNDLED_MODEL), *towers):
        modules = StageModules(pipeline, "fp32")
        for stage in pipeline.stages:
            unused.discard(shipped.trace_file(pipeline, stage))
            if stages and stage not in stages and shipped.has_trace(pipeline, stage):
                continue
            model = trace(modules(stage), *example_of(modules, stage), kept_weights=list(modules(stage).state_dict()))
            file = shipped.write_trace(pipeline, stage, model)
            print(f"{file.name}: {file.stat().st_size:,} bytes")
    for file in unused:
        file.unlink()


if __name__ == "__main__":
    main(sys.argv[1:])
