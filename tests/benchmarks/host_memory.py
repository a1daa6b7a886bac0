"""Growth of peak RSS per added parameter, from two depths of one Llama shape, each trained in a process of its own."""

import argparse
import json
import subprocess
import sys

import harness
import lightning as L
import torch
from architectures import ModelTask, llama, text

from lightning_megatrain.memory.system import peak_resident_bytes


class AfterSetup(L.Callback):
    def on_fit_start(self, trainer, module):
        self.peak = peak_resident_bytes()


def measure(depth, device, accumulate, precision, settings, frozen):
    harness.use_device(device)
    torch.set_num_threads(1)
    model = llama(hidden_size=512, intermediate_size=1408, num_hidden_layers=depth, num_key_value_heads=4)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not frozen or "norm" in name)
    module, setup = ModelTask(model, text(3 * accumulate, 1, 8)), AfterSetup()
    options = dict(precision=precision, accumulate_grad_batches=accumulate, gradient_clip_val=1.0, callbacks=[setup])
    harness.make_trainer(True, settings=settings, **options).fit(module)
    return sum(p.numel() for p in module.parameters()), setup.peak, peak_resident_bytes()


def growth(device="sim", accumulate=1, precision="bf16-mixed", settings=None, frozen=False, depths=(6, 22)):
    """Bytes per added parameter: the peak until setup ends, and the peak of the whole run."""
    # Simulated device memory comes from the heap, where glibc would keep the holes that it leaves.
    environment = harness.child_environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    runs = []
    for depth in depths:
        job = json.dumps([depth, device, accumulate, precision, settings, frozen])
        output = subprocess.run([sys.executable, __file__, "--job", job], env=environment, **harness.CAPTURE)
        assert output.returncode == 0, output.stderr
        runs.append(json.loads(output.stdout.splitlines()[-1]))
    added, setup, training = (large - small for small, large in zip(*runs, strict=True))
    return setup / added, training / added


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(measure(*json.loads(arguments.job))))
    else:
        for precision, accumulate in [("bf16-mixed", 1), ("bf16-mixed", 2), ("32-true", 1), ("32-true", 2)]:
            setup, training = growth(precision=precision, accumulate=accumulate)
            print(f"{precision}, {accumulate} micro-batches: setup {setup:.2f}, training {training:.2f}", flush=True)
