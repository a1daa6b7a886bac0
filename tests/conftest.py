import contextlib
import gc
import os

import pytest
import torch

os.environ.pop("MEGATRAIN_CONFIG", None)
# Deterministic, and small beside the models whose peaks the tests measure.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "128")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["sim", "cuda", "cpu"], default="sim", help="the device to stream through")
    parser.addoption("--auto", action="store_true", help="let the plan choose, where tests force a recompute")
    parser.addoption("--threads", action="store_true", help="give the lane its real thread in every test")
    parser.addoption("--thorough", action="store_true", help="also run the slow variants of tests")


def pytest_configure(config):
    import harness

    try:
        harness.use_device(config.getoption("--device"))
    except RuntimeError as error:
        raise pytest.UsageError(str(error)) from error
    if config.getoption("--auto"):
        harness.FORCED.update(harness.AUTO)
    harness.quieten()


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "test_simdevice.py" and config.getoption("--device") != "sim" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # One worker starts the crews, and each module's fixtures are made once.
        group = "ranks" if item.path.parent.name == "ranks" else item.path.stem
        if group in ("test_bench", "test_host_memory") and item.get_closest_marker("thorough"):
            group = item.name.encode().hex()  # Small groups run last, and each of these takes a minute.
        item.add_marker(pytest.mark.xdist_group(group))
        if item.path.parent.name in ("engine", "unchanged"):
            item.add_marker("latest_host")
    absent = {"sim": [], "cuda": ["simulated"], "cpu": ["simulated", "streaming"]}[config.getoption("--device")]
    dropped = {item for item in items if any(map(item.get_closest_marker, absent))}
    if not config.getoption("--thorough") and config.getoption("--device") != "cpu":
        is_card = config.getoption("--device") == "cuda" and "DRYCUDA_VALUES" not in os.environ
        slow = (item for item in items if item.get_closest_marker("thorough"))
        dropped.update(item for item in slow if not (is_card and "inductor" in item.name))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish(session):
    gc.freeze()  # Tests collect garbage to measure memory, and need not walk all that was imported.


@pytest.fixture(autouse=True)
def fresh_device(request):
    import harness

    harness.reset_device()
    is_late = request.node.get_closest_marker("latest_host") and not request.node.get_closest_marker("threads")
    is_late = is_late and not request.config.getoption("--threads")
    with harness.latest_host() if is_late else contextlib.nullcontext():
        yield
    harness.synchronize()  # Raises a race that was found while freeing memory.
    assert not torch._C._len_torch_dispatch_stack(), "a mode has outlived its run"


@pytest.fixture(params=[pytest.param("device", marks=pytest.mark.streaming), "cpu"])
def where(request):
    """Runs a test on the device with streaming and recompute forced, and on CPU with the defaults."""
    return request.param


@pytest.fixture(
    params=[
        pytest.param("device", marks=pytest.mark.streaming),
        pytest.param("cpu", marks=pytest.mark.thorough),
        pytest.param("unified", marks=pytest.mark.simulated),
    ]
)
def anywhere(request, monkeypatch):
    """As ``where``, and also on a device that shares the host's memory, as MPS does."""
    if request.param == "unified":
        monkeypatch.setattr("lightning_megatrain.memory.cuda.shares_host_memory", lambda device: True)
    return "cpu" if request.param == "cpu" else "device"
