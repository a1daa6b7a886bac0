"""A pytest plugin that puts first what only a card can show, since the check may run out of time."""

import itertools

import pytest

FIRST = (
    "tests/unchanged/test_model.py",
    "tests/kernels/test_fused.py::test_each_kernel_gives",
    "tests/engine/test_compile.py",
    "tests/engine/test_chunked_blocks.py",
    "tests/engine/test_matmul.py",
    "tests/engine/test_logits.py",
)
"""These take turns, so that each has begun whenever the time ends."""
LAST = (
    "tests/kernels/test_fused.py::test_each_kernel_compiles",
    "tests/test_docs.py",
    "tests/estimates/",
    "tests/planning/",
)
"""A card adds nothing to these."""


def ordered(names):
    """Inductor's tests are the first of their files, since no dry run computes their values."""
    groups = [
        sorted((name for name in names if name.startswith(start)), key=lambda name: "inductor" not in name)
        for start in FIRST
    ]
    first = dict.fromkeys(filter(None, itertools.chain(*itertools.zip_longest(*groups))))
    return [*first, *sorted((name for name in names if name not in first), key=lambda name: name.startswith(LAST))]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    by_name = {item.nodeid: item for item in items}
    items[:] = map(by_name.get, ordered(list(by_name)))
