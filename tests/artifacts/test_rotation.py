import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from capkit.artifacts.graphs import Tracer
from capkit.artifacts.optimize import EXTRACTOR_WEIGHTS
from capkit.artifacts.rotation import Rotation, rotate_tower
from capkit.extractors.build import new_extractor
from capkit.runtime.pipeline import Pipeline
from tests.extractors.support import pixels_of
from tests.tiny_networks import write_siglip_tower


@pytest.mark.parametrize("width", [13, 45, 64, 768, 1152])
def test_a_rotation_keeps_lengths_and_means_and_spreads_each_channel(width):
    rotation = Rotation.of_width(width)
    identity = np.eye(width)
    matrix = rotation(identity)
    np.testing.assert_allclose(matrix @ matrix.T, identity, atol=1e-5)
    np.testing.assert_allclose(rotation(np.ones(width)), np.ones(width), atol=1e-5)
    np.testing.assert_allclose(rotation.inverse()(matrix), identity, atol=1e-5)
    assert np.abs(matrix).max() * width**0.5 < 4  # a token with one large channel is not cut off in int8


def test_a_rotated_tower_gives_the_same_features(tmp_path):
    write_siglip_tower(tmp_path, side=7, layers=2)
    spec, extractor = new_extractor("siglip2", str(tmp_path))
    model = Tracer(Pipeline(spec))._trace_in_float32("extractor")
    weight = model.graph.initializers[f"{EXTRACTOR_WEIGHTS}siglip2.layers.1.mlp.fc2.weight"]
    plain_weight = weight.const_value.numpy()

    rotate_tower(model, f"{EXTRACTOR_WEIGHTS}siglip2.")
    assert not np.allclose(weight.const_value.numpy(), plain_weight)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs() if output.name.endswith("tokens")]
    pooled, grid = session.run(names, {"pixels": pixels_of(28).numpy()})
    expected = extractor(pixels_of(28))
    np.testing.assert_allclose(pooled, expected["pooled"].tokens, atol=1e-4)
    np.testing.assert_allclose(grid, expected["grid"].tokens, atol=1e-4)
