"""Rotate a SigLIP tower's tokens so that int8 rounds them well, after Ashkboos et al., "QuaRot" (NeurIPS 2024).

A few of a token's channels are far larger than the rest. They would set its scale, and leave the others few levels. A
rotation spreads them over all channels. It can be multiplied into the weights that read and write the tokens, so the
network computes the same function at no further cost, and no sample inputs are needed.

This rewrites the tower's traced graph, in which it finds the weights by the names that `MergingSiglip` gives them.
"""

import math
from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import Rewriter


def _spreading_matrix(size: int) -> np.ndarray:
    """Return an orthogonal matrix whose entries are all small, and which leaves a vector of ones as it is.

    It is the circular convolution with a chirp, which has every frequency at the same strength.
    """
    phases = 2 * math.pi * np.arange(size // 2 + 1) ** 2 / size
    phases[-1] = 0  # a real signal's highest frequency has no phase
    chirp = np.fft.irfft(np.exp(1j * phases), size)
    index = np.arange(size)
    return chirp[(index[:, None] - index) % size].astype(np.float32)


class Rotation(NamedTuple):
    """Rotates the last axis. It keeps each vector's mean and variance, so a norm without weights commutes with it.

    The axis is laid out as a rectangle, which is rotated along one side and then the other. For 768 channels that takes
    a fourteenth of the arithmetic of one matrix.
    """

    first: np.ndarray
    second: np.ndarray

    @classmethod
    def of_width(cls, width: int) -> "Rotation":
        side = max(divisor for divisor in range(1, math.isqrt(width) + 1) if width % divisor == 0)
        return cls(_spreading_matrix(side), _spreading_matrix(width // side))

    def inverse(self) -> "Rotation":
        return Rotation(self.second.T.copy(), self.first.T.copy())

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Rotate an array's last axis. A longer one is rotated in groups, such as one for each attention head."""
        rectangles = np.ascontiguousarray(vectors).reshape(-1, len(self.first), len(self.second))
        return (self.second @ (self.first @ rectangles).mT).reshape(vectors.shape)

    def insert_after(self, tokens: ir.Value | None) -> None:
        """Add nodes that rotate a graph's tokens [batch, tokens, width], and give the result to all that read them."""
        assert tokens is not None and tokens.graph is not None
        graph = tokens.graph
        readers = list(tokens.uses())
        build = Rewriter(graph, min((node for node, _ in readers), key=list(graph).index))
        rectangles = build("Reshape", tokens, build.constant(np.array([0, 0, len(self.first), len(self.second)])))
        # Both matrices multiply from the left, where quantisation does not take them for weights.
        half_rotated = build("Transpose", build("MatMul", build.constant(self.first), rectangles), perm=[0, 1, 3, 2])
        rotated = build("MatMul", build.constant(self.second), half_rotated)
        width = len(self.first) * len(self.second)
        flattened = build("Reshape", rotated, build.constant(np.array([0, 0, width])))
        for node, index in readers:
            node.replace_input_with(index, flattened)


class _Submodule:
    """A linear layer or a norm of the tower, as its graph holds it."""

    def __init__(self, graph: ir.Graph, name: str) -> None:
        self._weight = graph.initializers[f"{name}.weight"]
        self._bias = graph.initializers[f"{name}.bias"]

    @property
    def last_node(self) -> ir.Node:
        """The node that adds the bias. For a norm, that is the whole of it."""
        return self._bias.consumers()[0]

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias. A linear layer's weight is [outputs, inputs]."""
        assert self._weight.const_value is not None and self._bias.const_value is not None
        return self._weight.const_value.numpy(), self._bias.const_value.numpy()

    def write(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self._weight.const_value = ir.tensor(weight, name=self._weight.name)
        self._bias.const_value = ir.tensor(bias, name=self._bias.name)

    def rotate_inputs(self, rotation: Rotation) -> None:
        """Make a linear layer give the same outputs for rotated inputs."""
        weight, bias = self.read()
        self.write(rotation(weight), bias)

    def rotate_outputs(self, rotation: Rotation, start: int = 0) -> None:
        """Make a linear layer give its outputs rotated, from output number `start` on."""
        weight, bias = self.read()
        rotated_weight = rotation(weight[start:].T).T
        if start:
            rotated_weight = np.concatenate([weight[:start], rotated_weight])
        self.write(rotated_weight, np.concatenate([bias[:start], rotation(bias[start:])]))

    def fold_into(self, linear: "_Submodule") -> None:
        """Move a norm's weights into the layer that follows it."""
        gains, shifts = self.read()
        weight, bias = linear.read()
        linear.write(weight * gains, bias + weight @ shifts)
        self.write(np.ones_like(gains), shifts)
        self.last_node.resize_inputs(2)  # without its bias


class _Layer:
    """The submodules of one of the tower's layers."""

    def __init__(self, graph: ir.Graph, name: str) -> None:
        self.layer_norm1 = _Submodule(graph, f"{name}.layer_norm1")
        self.qkv_proj = _Submodule(graph, f"{name}.self_attn.qkv_proj")
        self.out_proj = _Submodule(graph, f"{name}.self_attn.out_proj")
        self.layer_norm2 = _Submodule(graph, f"{name}.layer_norm2")
        self.fc1 = _Submodule(graph, f"{name}.mlp.fc1")
        self.fc2 = _Submodule(graph, f"{name}.mlp.fc2")

    def rotate_after_norms(self, rotation: Rotation) -> None:
        """Take and give plain tokens, but rotate each norm's output as it is computed."""
        rotation.insert_after(self.layer_norm1.last_node.outputs[0])
        rotation.insert_after(self.layer_norm2.last_node.outputs[0])
        self.qkv_proj.rotate_inputs(rotation)
        self.fc1.rotate_inputs(rotation)

    def work_rotated(self, rotation: Rotation) -> None:
        """Take and give rotated tokens. Only the weights change."""
        self.layer_norm1.fold_into(self.qkv_proj)
        self.layer_norm2.fold_into(self.fc1)
        self.qkv_proj.rotate_inputs(rotation)
        self.fc1.rotate_inputs(rotation)
        self.out_proj.rotate_outputs(rotation)
        self.fc2.rotate_outputs(rotation)

    def rotate_values(self) -> None:
        """Rotate each head's values, and turn them back in the output's weights."""
        [split_heads] = [node for node in self.qkv_proj.last_node.outputs[0].consumers() if node.op_type == "Reshape"]
        shape = split_heads.outputs[0].shape
        assert shape is not None
        rotation = Rotation.of_width(cast(int, shape[-1]))
        _, bias = self.qkv_proj.read()
        self.qkv_proj.rotate_outputs(rotation, start=2 * len(bias) // 3)
        self.out_proj.rotate_inputs(rotation)


def rotate_tower(model: ir.Model, prefix: str) -> None:
    """Rotate, in place, the tokens between the first layer and the last norm. The weights' names start with `prefix`.

    The first layer's norms mute the large channels of the position embeddings. Rotated before those norms, these
    channels would drown the rest.
    """
    graph = model.graph
    layers: list[_Layer] = []
    while f"{prefix}layers.{len(layers)}.layer_norm1.weight" in graph.initializers:
        layers.append(_Layer(graph, f"{prefix}layers.{len(layers)}"))
    last_norm = _Submodule(graph, f"{prefix}post_layernorm")
    _, last_bias = last_norm.read()
    rotation = Rotation.of_width(len(last_bias))

    first_layer, *later_layers = layers
    first_layer.rotate_after_norms(rotation)
    if later_layers:
        rotation.insert_after(later_layers[0].layer_norm1.last_node.inputs[0])
        rotation.inverse().insert_after(last_norm.last_node.inputs[0])
    for layer in later_layers:
        layer.work_rotated(rotation)
    for layer in layers:
        layer.rotate_values()
