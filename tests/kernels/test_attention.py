import pytest
import torch

from capkit_kernels.attention import kernel, reference
from tests.kernels.cases import DEVICE, assert_near, each_dtype, in_double, on_gpu, random_tensors

BATCH = 3


# The last case that needs no GPU has enough rows to take the kernel for many rows.
@pytest.mark.parametrize(
    ("beam", "max_length", "heads", "head_width"),
    [
        (1, 3, 2, 16),
        (7, 21, 2, 16),
        (11, 11, 3, 16),
        on_gpu(11, 20, 8, 64),
        on_gpu(5, 20, 8, 64),
        on_gpu(5, 20, 4, 128),
    ],
)
@each_dtype
def test_self_attention_equals_its_reference(dtype, tolerance, beam, max_length, heads, head_width):
    random = random_tensors(dtype)
    width = heads * head_width
    projected = random(BATCH * beam, 3 * width)
    cache = [random(BATCH, heads, max_length * beam, head_width) for _ in range(2)]
    ancestors = torch.randint(beam, (BATCH, beam, max_length), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    position = torch.tensor([0, max_length // 2, max_length - 1], device=DEVICE)
    inputs = (projected, *cache, ancestors, position, random(width, width, scale=width**-0.5))
    reference_inputs = in_double(*inputs)
    expected = reference.self_attention(*reference_inputs)
    assert_near(kernel.self_attention(*inputs).double().sum(1), expected.sum(1), tolerance)
    torch.testing.assert_close(in_double(*cache), reference_inputs[1:3], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("beam", "tokens", "streams", "heads", "head_width"),
    [(1, 1, 1, 2, 16), (2, 5, 3, 2, 16), (5, 131, 1, 1, 32), (11, 50, 3, 2, 64), on_gpu(5, 49, 3, 8, 64)],
)
@each_dtype
def test_cross_attention_equals_its_reference(dtype, tolerance, beam, tokens, streams, heads, head_width):
    random = random_tensors(dtype)
    width = heads * head_width
    memory = [random(BATCH, streams * heads, tokens, head_width) for _ in range(2)]
    bias = random(BATCH, 1, 1, tokens).zero_()
    bias[1, ..., (tokens + 1) // 2 :] = -30_000
    inputs = (random(BATCH * beam, streams * width), *memory, bias, random(streams, width, width, scale=width**-0.5))
    expected = reference.cross_attention(*in_double(*inputs))
    assert_near(kernel.cross_attention(*inputs).double().sum(1), expected.sum(1), tolerance)
