"""The hand-fused encoder against the ordinary one."""

import pytest
import torch

from capkit.runtime.backends.fused_encoder import FusedEncoder, can_fuse_encoder
from capkit.runtime.stages import captioner_stages
from tests.kernels.cases import DEVICE, assert_near, feature_tensors, on_gpu
from tests.support import tiny_model

SMALL = {"max_length": 3, "encoder_layers": 1, "decoder_layers": 1}


def encoder_stage(dtype, **switches):
    """No weight keeps its first value, so no two norms or biases are alike."""
    model = tiny_model(**SMALL | switches)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1 or parameter.count_nonzero() == 0:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return captioner_stages(model.to(DEVICE, dtype), 3)["encoder"]


@pytest.mark.parametrize(
    ("switches", "batch"),
    [
        ({"encoder_layers": 2, "decoder_layers": 2}, 2),
        ({"encoder": "plain", "decoder": "plain"}, 1),
        on_gpu({"decoder": "plain"}, 7),
        on_gpu({}, 70),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_fused_encoder_gives_the_ordinary_ones_memory_and_first_state(switches, batch):
    tensors = feature_tensors(batch)
    expected = encoder_stage(torch.float32, **switches)(tensors)
    stage = encoder_stage(torch.float16, **switches)
    assert can_fuse_encoder(stage.step)
    fused = FusedEncoder(stage.step)
    for tensor in fused._start(batch).values():  # a search changes these in place, and must not change the next
        tensor.fill_(1)

    found = fused(tensors)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.is_contiguous()
        if name.startswith(("memory_keys", "memory_values")):
            assert_near(tensor, expected[name].double(), 0.01)
        else:
            assert torch.equal(tensor, expected[name].to(tensor.dtype)), name


@pytest.mark.parametrize("switches", [{"lgfm": False}, {"encoder": "plain"}, {"heads": 4}], ids=str)
def test_other_encoders_are_left_to_torch(switches):
    assert not can_fuse_encoder(encoder_stage(torch.float16, **switches).step)
