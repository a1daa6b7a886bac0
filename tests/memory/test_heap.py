import harness
import pytest
import torch

from lightning_megatrain.memory import heap


def test_the_heap_is_trimmed_once_it_has_grown_beyond_what_a_block_takes(monkeypatch):
    watch, trims = heap.Heap(torch.device("cpu")), []
    monkeypatch.setattr(heap, "return_freed_memory", lambda: trims.append(step))
    for step, size in enumerate([9, 9.5, 8, 10.5, 9, 9.9, 10.1]):  # noqa: B007
        monkeypatch.setattr(heap, "resident_bytes", lambda size=size: size * heap.SLACK)
        watch.check()
    assert trims == [3, 6]


@pytest.mark.parametrize("activations, trims", [("recompute", True), ("keep", False)])
def test_a_cpu_that_recomputes_trims_and_trains_alike(activations, trims, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "SLACK", -(2**40))
    monkeypatch.setattr(heap, "return_freed_memory", lambda real=heap.return_freed_memory: calls.append(real()))
    harness.both_ways(harness.Task, "cpu", settings=dict(activations=activations))
    assert bool(calls) == trims
