import contextlib
import csv
from unittest import mock

import harness
import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from architectures import ModelTask, llama, text
from harness import Task, Validated, stack, train

from lightning_megatrain import MegaTrainMonitor
from lightning_megatrain.memory import timeline
from lightning_megatrain.plugins import hint, watchers


def rows_of(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [{name.removeprefix("megatrain/"): value for name, value in row.items()} for row in csv.DictReader(file)]
    return [{name: float(value) for name, value in row.items() if value} for row in rows if row.get("step_seconds")]


def test_it_logs_on_lightnings_cadence_and_changes_no_result(where, tmp_path):
    class Tokens(Validated, ModelTask):
        pass

    build, logger = lambda: Tokens(llama(), text(8)), L.pytorch.loggers.CSVLogger(tmp_path)
    options = dict(accumulate_grad_batches=2, val_check_interval=3)
    ours = train(build, True, where, logger=logger, log_every_n_steps=2, callbacks=[MegaTrainMonitor()], **options)
    harness.assert_same(ours.record, train(build, True, where, **options).record, harness.EXACT)
    rows, batch = rows_of(ours.trainer.logger), ours.module.batches[0]["input_ids"]
    assert [row["step"] for row in rows] == [1, 3] and not timeline._open
    for row in rows:
        assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(2 * batch.numel())
        assert row["samples_per_second"] * row["step_seconds"] == pytest.approx(2 * len(batch))
        assert row["host_bytes"] > 10**8 and ("device_bytes" in row) == (where == "device")
        assert where == "device" or 0 == row["upload_wait_seconds"] < row["update_wait_seconds"]


def test_it_needs_a_logger():
    with pytest.raises(ValueError, match="no logger"):
        train(Task, True, "cpu", callbacks=[MegaTrainMonitor()])


def test_the_other_namespace(tmp_path):
    from pytorch_lightning.demos.boring_classes import BoringModel

    logger, module = pl.loggers.CSVLogger(tmp_path), BoringModel()
    options = harness.QUIET | dict(logger=logger, log_every_n_steps=1, max_steps=2, limit_val_batches=0)
    pl.Trainer(strategy="megatrain", accelerator="cpu", callbacks=[MegaTrainMonitor(lambda _: 7)], **options).fit(
        module
    )
    assert [row["tokens_per_second"] * row["step_seconds"] for row in rows_of(logger)] == pytest.approx([7, 7])
    assert watchers.zeroes_after_update(module, pl)


@contextlib.contextmanager
def machine(link, ram):
    import simdevice
    from simdevice.host_time import virtual_host

    simdevice.configure(link_bytes_per_second=link, flops_per_second=1e10, memory_bytes_per_second=1e15)
    with virtual_host(ram, 0.0):
        yield


def run(rows=32, **options):
    class Silent(Task):
        def note(self, value):
            """Reading the loss would make the host wait for the device."""

    build = lambda: Silent(stack(depth=4, width=64), [torch.randn(rows, 64)] * 200)  # noqa: E731
    with mock.patch.object(hint, "rank_zero_info") as say:
        train(build, True, max_steps=6, gradient_clip_val=1.0, **options)
    return [call.args[0] for call in say.call_args_list]


@pytest.mark.simulated
@pytest.mark.parametrize(
    "link, ram, cause, advice",
    [
        (2e8, 1e13, "upload", "batch_size about"),
        (1e13, 5e8, "update", "accumulate_grad_batches from 1"),
        (1e13, 1e13, None, None),
    ],
)
def test_waits_are_charged_to_their_cause_and_one_hint_names_the_number(link, ram, cause, advice, tmp_path):
    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    with machine(link, ram):
        hints = run()
        assert run(logger=logger, log_every_n_steps=6, callbacks=[MegaTrainMonitor()]) == hints
        (row,) = rows_of(L.pytorch.loggers.CSVLogger(tmp_path, version=0))
        shares = {name: row[f"{name}_wait_seconds"] / row["step_seconds"] for name in timeline.CAUSES}
        if cause is None:
            assert not hints and sum(shares.values()) < 0.05
            return
        assert max(shares, key=shares.get) == cause and len(hints) == 1 and advice in hints[0]
        number = int(hints[0].split("about ")[1].split()[0].rstrip(","))
        assert not run(**dict(rows=32 * number) if cause == "upload" else dict(accumulate_grad_batches=number))
