"""Real shapes on real cards' rates, in virtual time. ``make benchmark NAME=cards`` has all of them, at full depth."""

import dataclasses

import pytest
from profiles import CARDS, SHAPES, products_only, simulate, without_host

from lightning_megatrain.memory.timeline import TRACKS

pytestmark = pytest.mark.simulated

CARD = products_only(CARDS["4090"])
SHAPE = dataclasses.replace(SHAPES["8B"], depth=8, vocabulary=32_000)
# The card has as much too little memory for a quarter of the model as it has for all of it.
SMALLER = dataclasses.replace(CARD, memory=16 * 2**30)


def run(card=SMALLER, tokens=16384, **options):
    result = simulate(card, SHAPE, tokens, scale=64, **options)
    assert result.predicted_seconds == pytest.approx(result.seconds, rel=0.1)
    return result


def test_just_above_the_tokens_that_hide_an_upload_the_device_hardly_waits():
    result = run(without_host(CARD), 1.1 * CARD.flops / CARD.link, settings=dict(resident_blocks=0))
    assert result.seconds <= 1.05 * result.counters.compute_seconds


def test_the_update_hides_behind_the_backward_and_the_timeline_shows_it():
    result = run(traces=True)
    assert result.share_of_ceiling >= 0.9
    busy = {
        track: sum(e["dur"] for e in result.trace["traceEvents"] if e.get("cat") == track) / 2e6 for track in TRACKS
    }
    assert busy["compute"] == pytest.approx(result.counters.compute_seconds, rel=0.05)
    assert busy["download"] == pytest.approx(result.counters.download_seconds, rel=0.05)
    assert busy["compute"] + busy["host"] > 1.5 * result.seconds


def test_an_update_that_must_wait_for_the_norm_shows_on_the_clock():
    result = run(gradient_clip_val=1.0)
    update = 28 * SHAPE.parameters / CARD.ram
    assert 0.5 * update < result.seconds - result.counters.compute_seconds < update
