import pytest
from benchmarks.host_memory import growth

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("accumulate, limit", [(1, 14.5), (2, 18.5)])
def test_bytes_per_added_parameter(accumulate, limit):
    setup, training = growth(accumulate=accumulate)
    assert setup < 4.5, "setup holds the model twice"
    assert 13 < training <= limit
