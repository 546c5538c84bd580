"""The CPU's linear layers."""

import pytest
import torch
from torch import nn

from evalray.models.torch_backend.packed_linear import PackedLinear, pack_linear_layers


def test_a_lone_row_in_bfloat16_rounds_as_it_does_in_a_batch():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1536, 4096)).bfloat16().requires_grad_(False)
    pack_linear_layers(network, torch.bfloat16)
    if not isinstance(network[0], PackedLinear):
        pytest.skip("this processor has no fast bfloat16")
    rows = torch.randn(8, 1, 1536).bfloat16()

    assert torch.equal(torch.cat([network(row[None]) for row in rows]), network(rows))
