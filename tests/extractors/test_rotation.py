import copy

import pytest
import torch

from capkit.extractors.build import new_extractor
from capkit.extractors.rotation import Rotation
from tests.extractors.support import pixels_of
from tests.tiny_networks import write_siglip_tower


@pytest.mark.parametrize("width", [13, 45, 64, 768, 1152])
def test_a_rotation_keeps_lengths_and_means_and_spreads_each_channel(width):
    rotation = Rotation.of_width(width)
    identity = torch.eye(width)
    matrix = rotation(identity)
    torch.testing.assert_close(matrix @ matrix.T, identity, atol=1e-5, rtol=0)
    torch.testing.assert_close(rotation(torch.ones(width)), torch.ones(width), atol=1e-5, rtol=0)
    torch.testing.assert_close(rotation.inverse()(matrix), identity, atol=1e-5, rtol=0)
    assert matrix.abs().max() * width**0.5 < 4  # a token with one large channel is not cut off in int8


def test_the_tower_that_is_prepared_for_int8_gives_the_same_features(tmp_path):
    write_siglip_tower(tmp_path, side=10)
    _, plain = new_extractor("siglip2", str(tmp_path))
    prepared = copy.deepcopy(plain)
    prepared.prepare_for_int8()
    weight_name = "parts.siglip2.layers.1.mlp.fc2.weight"
    assert not torch.allclose(prepared.get_parameter(weight_name), plain.get_parameter(weight_name))
    torch.testing.assert_close(prepared(pixels_of(40)), plain(pixels_of(40)), atol=1e-4, rtol=0)
