"""The server's attention and its masks, against dense ones."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from activation_server.models.attention import Visibility, causal_attention, flex_tiles
from activation_server.models.token_batch import TokenBatch

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.most_elements = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.add(func.overloadpacket.__name__)
        self.most_elements = max(self.most_elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def attend(query, key, value, window, **options):
    module = SimpleNamespace(visibility=Visibility(window, CPU))
    return causal_attention(module, query, key, value, None, **options)[0]


@pytest.mark.parametrize("window", [None, 1, 2, 100, 128, 129, 200, 299])
def test_the_blocked_attention_is_dense_attention_with_a_window_a_cap_and_sinks(window):
    torch.manual_seed(0)
    query, (key, value), sinks = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 2, 300, 8), torch.randn(4)
    behind = torch.arange(300)[:, None] - torch.arange(300)
    scores = 3 * torch.tanh(query @ key.repeat_interleave(2, 1).mT * 0.5 / 3)
    weights = scores.exp() * ((behind >= 0) & (behind < (window or 300)))
    expected = weights @ value.repeat_interleave(2, 1) / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])

    found = attend(query, key, value, window, scaling=0.5, softcap=3.0, s_aux=sinks)

    torch.testing.assert_close(found, expected.transpose(1, 2))


@pytest.mark.parametrize("window", [None, 4096])
def test_memory_grows_with_the_length_and_not_its_square(window):
    with Operations() as operations:
        attend(*torch.zeros(3, 1, 1, 8192, 4), window, softcap=3.0)

    assert operations.most_elements <= 128 * 8192


@pytest.mark.parametrize(("dtype", "uses_sdpa"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_cpu_gets_sdpa_in_float32(dtype, uses_sdpa):
    with Operations() as operations:
        attend(*torch.zeros(3, 1, 1, 9, 4, dtype=dtype), None)

    assert any("scaled_dot_product" in name for name in operations.names) == uses_sdpa


@pytest.mark.parametrize("window", [None, 8, 300])
@pytest.mark.parametrize("length", [40, 640, 700])
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_block_mask_from_the_lengths_is_the_one_from_the_dense_mask(is_packed, length, window):
    lengths = [[length], [1, length - 20, 7], [length // 5, length // 5 * 3]] if is_packed else [[length]]
    sequence = np.tile(-1 - np.arange(length), (len(lengths), 1))  # Each token of padding is on its own.
    for row, each in zip(sequence, lengths, strict=True):
        row[: sum(each)] = np.repeat(np.arange(len(each)), each)
    behind = np.arange(length)[:, None] - np.arange(length)
    dense = torch.tensor((sequence[:, :, None] == sequence[:, None]) & (behind >= 0) & (behind < (window or length)))
    expected = create_block_mask(lambda row, head, q, k: dense[row, q, k], len(dense), None, length, length, "cpu")
    batch = TokenBatch(sequence, lengths, is_packed)

    found = batch.block_mask(window, CPU)

    for table in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(found, table), getattr(expected, table)), table
    row, query, key = torch.meshgrid(*map(torch.arange, dense.shape), indexing="ij")
    assert torch.equal(found.mask_mod(row, 0, query, key), dense)
    assert batch.block_mask(window, CPU) is found


@pytest.mark.parametrize(("width", "itemsize"), [(128, 4), (256, 4), (512, 4), (256, 2), (512, 2)])
def test_flex_attentions_tiles_fit_an_rtx_4090(width, itemsize):
    def shared_bytes(BLOCK_M, BLOCK_N, num_stages, **_):
        return (BLOCK_M + 2 * (num_stages - 1) * BLOCK_N) * width * itemsize + BLOCK_M * BLOCK_N * 4

    if (width, itemsize) == (256, 4):  # What the compiler reports for torch's own tiles.
        assert shared_bytes(64, 16, 3) // 1000 == 135
    assert shared_bytes(**flex_tiles(width, itemsize, has_little_shared_memory=True)) <= 101_376
