import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from capkit_export.onnx_graph.written_slots import attend_to_written_slots


def session_of(model):
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("beam_slots", [[0, 1], [2, 3], [4, 5]])
def test_attention_is_the_same_and_never_reads_later_slots(beam_slots):
    model = ir.from_proto(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        step (float[1, 1, 6, 4] cache, int64[1, 1, 2, 3] slots, float[1, 1, 2, 4] x, float[1, 1, 2, 6] mask)
            => (float[1, 1, 2, 4] y, float[1, 1, 6, 4] values) {
            keys = ScatterND(cache, slots, x)
            values = ScatterND(cache, slots, x)
            transposed = Transpose<perm = [0, 1, 3, 2]>(keys)
            scores = MatMul(x, transposed)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            y = MatMul(weights, values)
        }
    """)
    )
    random = np.random.default_rng(0)
    is_later = np.arange(6) > beam_slots[-1]
    is_hidden = is_later | (np.arange(6) % 2 != np.arange(2)[:, None])
    inputs = {
        "cache": random.standard_normal((1, 1, 6, 4), np.float32),
        "slots": np.array([[[[0, 0, slot] for slot in beam_slots]]]),
        "x": random.standard_normal((1, 1, 2, 4), np.float32),
        "mask": np.where(is_hidden, np.float32(-30_000), np.float32(0))[None, None],
    }
    [expected] = session_of(model).run(["y"], inputs)

    attend_to_written_slots(model)
    inputs["cache"][:, :, is_later] = np.nan
    found, values = session_of(model).run(None, inputs)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert values.shape == inputs["cache"].shape
