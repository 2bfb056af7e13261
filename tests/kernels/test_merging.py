"""The merging kernels against `capkit.extractors.token_merging`, and the fused tower against the ordinary one."""

import pytest
import torch

from capkit.extractors.token_merging import match_tokens, merge_tokens
from capkit.runtime.backends.fused_tower import fuse_extractor
from capkit_kernels.merging.kernel import Groups, add_merge_and_norm, match
from tests.kernels.cases import DEVICE, assert_near, on_gpu, random_tensors, tiny_tower

BATCH = 2


@pytest.mark.parametrize(
    ("tokens", "merges", "width"), [(37, 9, 24), (5, 4, 16), on_gpu(196, 16, 768), on_gpu(121, 4, 768)]
)
def test_merging_equals_its_reference(tokens, merges, width):
    random = random_tensors(torch.float16)
    keys = random(BATCH, tokens, 16)
    keys[0, :5] = keys[0, 0] + 0.05 * random(5, 16).cumsum(0)  # a chain: each is nearest to the one before
    x = random(BATCH, tokens, width)
    branch = random(BATCH, tokens, width)
    sizes = 1 + random(BATCH, tokens).float().abs().round()
    token_of_patch = torch.arange(tokens + 3, device=DEVICE).repeat(BATCH, 1) % tokens
    norm = torch.nn.LayerNorm(width, eps=0.1).requires_grad_(False)
    norm.weight.data = random(width)
    norm.bias.data = random(width)
    groups = Groups(sizes, sizes.log().half(), token_of_patch)
    total, normed, merged = add_merge_and_norm(x, branch, norm, keys.flatten(0, 1), groups, merges)

    destinations = match_tokens(keys[:, None], merges)
    expected, expected_sizes = merge_tokens(x.double() + branch, sizes, destinations, tokens - merges)
    assert torch.equal(merged.token_of_patch, destinations.gather(1, token_of_patch))
    assert torch.equal(merged.sizes, expected_sizes)
    torch.testing.assert_close(merged.log_sizes, expected_sizes.log().half())
    assert_near(total, expected, 2e-3)
    assert_near(normed, norm.double()(expected), 2e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan])
def test_keys_that_cannot_be_told_apart_still_leave_the_right_count_of_tokens(value):
    keys = torch.full((9, 16), value, dtype=torch.float16, device=DEVICE)
    destinations, _ = match(keys, torch.arange(9, device=DEVICE)[None], 4)
    assert destinations.unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
@torch.no_grad()
def test_the_fused_tower_gives_the_ordinary_ones_features():
    pixels = torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {"pixels": pixels.to(DEVICE)}
    plain = tiny_tower(torch.float32)
    assert fuse_extractor(plain) is None
    expected = plain(tensors)
    found = fuse_extractor(tiny_tower())(tensors)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if tensor.is_floating_point():
            assert_near(tensor, expected[name].double(), 0.01)
        else:
            assert torch.equal(tensor, expected[name])
