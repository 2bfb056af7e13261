import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from capkit_export.onnx_graph.quantize import quantize_matmuls, quantize_weight


def matmul_graph(weight, activation):
    """Return the graph of activation(rows) @ weight."""
    *stack, inputs, outputs = weight.shape
    rows = ", ".join([*map(str, stack), "rows"])
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        matmul (float[{rows}, {inputs}] x) => (float[{rows}, {outputs}] y) {{
            hidden = {activation}(x)
            y = MatMul(hidden, weight)
        }}
    """)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "weight"))
    return ir.from_proto(proto)


def run(model, rows):
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": rows.astype(np.float32)})[0]


def worst_error(weight, rows, activation, outliers):
    model = matmul_graph(weight, activation)
    expected = run(model, rows)
    quantize_matmuls(model, outliers)
    assert "MatMul" not in {node.op_type for node in model.graph}
    return (np.linalg.norm(run(model, rows) - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("inputs", [1, 2, 63, 768])
def test_no_pair_of_weights_can_saturate_without_vnni(inputs):
    weight = np.random.default_rng(0).standard_normal((inputs, 200), np.float32)
    integers, scales = quantize_weight(weight)
    pairs = np.pad(integers.astype(int), ((0, inputs % 2), (0, 0))).reshape(-1, 2, 200)
    assert 255 * np.abs(pairs.sum(axis=1)).max() < 2**15
    assert (np.abs(integers * scales - weight) <= 0.501 * scales).all()
    assert np.median(np.abs(pairs).max(axis=(0, 1))) > 80  # finer than 7 bits


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("inputs", [64, 67, 1030])
def test_the_largest_inputs_do_not_saturate_on_this_cpu(inputs, rows):
    """Every input is the largest uint8, and the weights fill each way of pairing up four neighbours."""
    patterns = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [1, 0, 0, 1], [0, -1, -1, 0]]).T
    weight = np.tile(patterns, (inputs, 4))[:inputs]
    assert worst_error(weight, np.ones((rows, inputs)), "Identity", outliers=False) < 0.01


def test_a_large_input_that_counts_for_little_does_not_flatten_its_row():
    random = np.random.default_rng(0)
    weight = random.standard_normal((256, 32))
    rows = random.standard_normal((9, 256))
    weight[5] /= 300
    rows[:, 5] = 300
    assert worst_error(weight, rows, "Gelu", outliers=False) > 0.3
    assert worst_error(weight, rows, "Gelu", outliers=True) < 0.02


def test_a_row_of_negative_gelu_outputs_is_not_clipped():
    random = np.random.default_rng(0)
    assert worst_error(random.standard_normal((256, 32)), -random.random((9, 256)), "Gelu", outliers=True) < 0.04


def test_relu_outputs_get_the_whole_range_and_negative_inputs_count_for_nothing():
    weight = np.eye(256)
    levels = np.arange(256.0)[None]
    assert worst_error(weight, levels, "Relu", outliers=False) < 1e-6
    model = matmul_graph(weight, "Relu")
    quantize_matmuls(model)
    rows = np.concatenate([np.where(levels % 2, levels, -1e4), -1 - levels])
    np.testing.assert_allclose(run(model, rows), rows.clip(0), rtol=1e-6)


@pytest.mark.parametrize("activation", ["Identity", "Gelu", "Relu"])
@pytest.mark.parametrize("outliers", [False, True])
def test_a_row_does_not_depend_on_the_others(activation, outliers):
    random = np.random.default_rng(0)
    weight = random.standard_normal((256, 32))
    weight[3] = 0
    model = matmul_graph(weight, activation)
    quantize_matmuls(model, outliers)
    rows = random.standard_normal((3, 256)) * np.array([[1], [1000], [0]])
    together = run(model, rows)
    among_copies = run(model, rows[[0, 0, 0]])  # as many rows, since AVX-512 adds a lone row in another order
    np.testing.assert_array_equal(together[0], among_copies[0])
    assert (together[2] == 0).all()


@pytest.mark.parametrize("count", [1, 3])
def test_each_matrix_of_a_stack_gives_what_it_would_alone(count):
    random = np.random.default_rng(0)
    weights = random.standard_normal((count, 64, 32))
    rows = random.standard_normal((count, 5, 64)) * 10.0 ** np.arange(count)[:, None, None]
    models = [matmul_graph(weight, "Identity") for weight in (weights, *weights)]
    for model in models:
        quantize_matmuls(model)
    stacked, *alone = models
    np.testing.assert_allclose(run(stacked, rows), list(map(run, alone, rows)), rtol=1e-6)
