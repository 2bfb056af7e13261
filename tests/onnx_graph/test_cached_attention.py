import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as common
import onnxruntime
import pytest

from capkit_export.onnx_graph.cached_attention import fuse_cached_attention

PHOTOS, HEADS, LENGTH, WIDTH = 3, 2, 4, 8


def step_graph(beam):
    cache = f"float[batch, {HEADS}, {LENGTH * beam}, {WIDTH}]"
    rows = f"float[batch, {HEADS}, {beam}, {WIDTH}]"
    return ir.from_proto(
        onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        step ({cache} keys, {cache} values, {rows} query, {rows} key, {rows} value, int64[batch] position,
              int64[batch, {beam}, {LENGTH}] ancestors, int64[batch, {HEADS}, {beam}, 3] slots,
              float[batch, 1, {beam}, {LENGTH * beam}] mask) => ({rows} y, {cache} next_keys, {cache} next_values) {{
            next_keys = ScatterND(keys, slots, key)
            next_values = ScatterND(values, slots, value)
            transposed = Transpose<perm = [0, 1, 3, 2]>(next_keys)
            scores = MatMul(query, transposed)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            y = MatMul(weights, next_values)
        }}
    """)
    )


def attend_at_each_step(model, beam, unwritten):
    """Return the outputs of a search with random ancestors, in a cache that starts full of `unwritten`."""
    common.RemoveUnusedNodesPass()(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    keys = np.full(PHOTOS * HEADS * LENGTH * beam * WIDTH, unwritten, np.float32)
    keys = values = keys.reshape(-1, *session.get_inputs()[0].shape[1:])
    random = np.random.default_rng(0)
    ancestors = np.full((PHOTOS, beam, LENGTH), -1)
    outputs = []
    for position in range(LENGTH):
        ancestors = np.take_along_axis(ancestors, random.integers(0, beam, (PHOTOS, beam, 1)), axis=1)
        ancestors[..., position] = np.arange(beam)
        is_visible = (ancestors[..., None] == np.arange(beam)).reshape(PHOTOS, 1, beam, -1)
        slots = np.stack(np.indices((PHOTOS, HEADS, beam)), axis=-1) + np.array([0, 0, position * beam])
        inputs = {"keys": keys, "values": values, "position": np.full(PHOTOS, position), "ancestors": ancestors}
        inputs |= {"slots": slots, "mask": np.where(is_visible, np.float32(0), np.float32(-30_000))}
        for name in ("query", "key", "value"):
            inputs[name] = random.standard_normal((PHOTOS, HEADS, beam, WIDTH), np.float32)
        attended, keys, values = session.run(None, inputs)
        outputs.append(attended)
    return np.stack(outputs)


@pytest.mark.parametrize("beam", [1, 3])
def test_fused_attention_is_the_same_and_reads_no_unwritten_slot(beam):
    model = step_graph(beam)
    expected = attend_at_each_step(model, beam, unwritten=0)
    fuse_cached_attention(model)
    np.testing.assert_allclose(attend_at_each_step(model, beam, unwritten=np.nan), expected, atol=1e-5)
