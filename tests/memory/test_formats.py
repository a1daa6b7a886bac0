import contextlib

import numba
import numpy as np
import pytest
import torch

from lightning_megatrain.memory.formats import FORMATS, accumulate, as_array, narrow
from lightning_megatrain.memory.workers import Workers

DTYPES = [torch.bfloat16, torch.float16]


def every_value(dtype):
    return torch.arange(2**16, dtype=torch.int32).to(torch.uint16).view(dtype)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_value_widens_as_in_torch(dtype):
    wide = torch.ones(2**16)
    with contextlib.closing(Workers()) as workers:
        accumulate(workers, wide, every_value(dtype), add=False)
        assert_identical(wide, every_value(dtype).float())
        accumulate(workers, wide.fill_(1), every_value(dtype), add=True)
        assert_identical(wide, every_value(dtype).float() + 1)


@numba.njit
def narrow_all(values, out, kind):
    for i in range(values.size):
        out[i] = narrow(values[i], kind)


@pytest.mark.parametrize("dtype", DTYPES)
def test_narrowing_rounds_as_in_torch(dtype):
    exact = every_value(dtype).float()
    ties = (exact[1:] + exact[:-1]) / 2
    random = torch.from_numpy(np.random.default_rng(0).integers(2**32, size=10**6, dtype=np.uint32).view(np.float32))
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), random, torch.tensor([65519.9, 65520.0, 3.4e38])])
    out = torch.empty_like(values, dtype=dtype)
    narrow_all(values.numpy(), as_array(out), FORMATS[dtype])
    assert_identical(out, values.to(dtype))
