import pytest
from benchmarks.host_memory import ROWS, growth

pytestmark = [pytest.mark.simulated, pytest.mark.thorough]


@pytest.mark.parametrize("row, accumulate", [("8bit, fold", 1), ("exact", 1), ("exact", 2), ("8bit", 1)])
def test_bytes_per_added_parameter(row, accumulate):
    limit = ROWS[row][accumulate]
    setup, training, *_ = growth(accumulate=accumulate, settings=ROWS[row][0], shape=(768, 6, 12))
    assert setup < 4.5, "setup holds the model twice"
    assert 0.85 * limit < training <= limit
