"""Real models at full size: the time of a step, and of one more layer.

``make benchmark-cuda NAME=roofline VALUES=small`` is a dry run. Each kernel takes the longer of its FLOPs and its bytes
at the card's peak rates. A forward or a backward takes as long as the busiest of the device, the link's two directions,
the RAM and the training thread, and an update that is late shares the next forward's time. On a card, ``python`` on
this file measures.
"""

import argparse
import contextlib
import json
import logging
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import harness
import lightning as L
import torch
import transformers as T
from architectures import ModelTask

from lightning_megatrain.estimates.cards import card_of
from lightning_megatrain.planning.cost import LATE, Hardware

K, GIB, LENGTH, STEPS = 1024, 2**30, 2048, 4
LAUNCH_SECONDS = 8e-6
"""In torch's C++ and the driver, which a dry run does not tell from its own time."""


def shape(kind, width, inner, depth, heads, groups, vocabulary, **more):
    sizes = dict(hidden_size=width, intermediate_size=inner, num_hidden_layers=depth, vocab_size=vocabulary)
    return kind, sizes | dict(num_attention_heads=heads, num_key_value_heads=groups) | more


EXPERTS = dict(head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
MODELS = {
    "SmolLM2 135M": shape("llama", 576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
    "Llama 3.2 1B": shape("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),
    "Llama 3 8B": shape("llama", 4096, 14336, 32, 32, 8, 128256),
    "Qwen3 8B": shape("qwen3", 4096, 12288, 36, 32, 8, 151936),
    "Qwen2.5 14B": shape("qwen2", 5120, 13824, 48, 40, 8, 152064),
    "Qwen3-30B-A3B": shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, **EXPERTS),
}
COMPILE, LEAN, RECOMPUTE = dict(compile=True), dict(preset="lean"), dict(activations="recompute")
FP8, INT8 = dict(matmul="fp8"), dict(matmul="int8")


class Job(NamedTuple):
    """With clipping. Without ``settings`` it is plain Lightning."""

    model: str
    card: str
    ram: int
    tokens: int
    micro_batches: int
    settings: dict | None
    lora: int | None = None
    more_layers: int = 0
    length: int = LENGTH
    memory: float | None = None
    """GiB, in place of the card's own."""


# Each with its most milliseconds and launches. Those of int8 are at a 3080's rates, and the others at a 4090's.
LAYERS = {
    "recomputed": (RECOMPUTE, None, None),
    "the defaults": ({}, 190, None),
    "compile, recomputed": (COMPILE | RECOMPUTE, 182, None),
    "compile": (COMPILE, 160, None),
    "lean, recomputed": (LEAN | RECOMPUTE, None, None),
    "lean, compile, recomputed": (LEAN | COMPILE | RECOMPUTE, 270, 350),
    "fp8, recomputed": (FP8 | RECOMPUTE, None, None),
    "fp8, compile, recomputed": (FP8 | COMPILE | RECOMPUTE, 125, None),
    "int8, recomputed": (INT8 | RECOMPUTE, None, None),
    "int8, compile, recomputed": (INT8 | COMPILE | RECOMPUTE, 240, None),
}
MORE_LAYERS = 8
# Each with its fewest tokens a second.
ROWS = [
    (Job("Llama 3 8B", "4090", 256, 16 * K, 4, COMPILE), 2600),
    (Job("Qwen2.5 14B", "3090", 384, 16 * K, 4, COMPILE), 650),
    (Job("Llama 3 8B", "H100 24GB", 256, 16 * K, 4, COMPILE), 11000),
    (Job("Llama 3 8B", "3080", 29, 8 * K, 8, LEAN | COMPILE), 850),
    (Job("Qwen3 8B", "3080", 29, 8 * K, 8, LEAN | COMPILE), 0),
    (Job("Llama 3 8B", "4090", 256, 16 * K, 4, {}), 0),
    (Job("Qwen3-30B-A3B", "4090", 96, 16 * K, 1, dict(frozen_weights="bf16"), lora=16), 0),
    *((Job("SmolLM2 135M", "4090", 29, 4 * K, 1, each), 0) for each in (None, {}, COMPILE)),
    *((Job("Llama 3.2 1B", "H100", 64, 4 * K, 1, each), 0) for each in (None, {}, COMPILE)),
    (Job("Qwen2.5 14B", "4090", 384, 16 * K, 8, COMPILE | FP8), 2000),
    (Job("Qwen2.5 14B", "4090", 384, 16 * K, 4, COMPILE | FP8), 0),
    (Job("Qwen2.5 14B", "4090", 384, 16 * K, 8, COMPILE), 0),
    (Job("Llama 3 8B", "3080", 29, 8 * K, 8, LEAN | COMPILE | INT8), 0),
]


def memory_of(job):
    return int(job.memory * GIB) if job.memory else card_of(job.card, None, None).memory


def config_of(job):
    kind, sizes = MODELS[job.model]
    more = dict(num_hidden_layers=sizes["num_hidden_layers"] + job.more_layers, use_cache=False)
    return T.AutoConfig.for_model(kind, **dict(tie_word_embeddings=False, max_position_embeddings=K * K) | sizes | more)


def build(job, host):
    with torch.device("meta" if host else "cpu"):
        model = T.AutoModelForCausalLM.from_config(config_of(job), dtype=torch.float32)
        if job.lora:
            import peft

            targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
            peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora, target_modules=targets), model)
    if host:
        host.fill(model)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    frequencies, count = 1 / torch.arange(1, model.config.vocab_size + 1), STEPS * job.micro_batches
    ids = torch.multinomial(frequencies, count * job.tokens, replacement=True).view(count, -1, job.length)
    batches = [dict(input_ids=each, labels=each) for each in ids.pin_memory()]
    return Quiet(model, batches, lambda given: torch.optim.AdamW([p for p in given if p.requires_grad], fused=True))


class Quiet(ModelTask):
    def note(self, value):
        """Reading the loss would make the host wait for the device."""


class Stopwatch(L.Callback):
    def __init__(self, finish):
        self._finish, self._ends = finish, []

    def on_train_batch_end(self, trainer, *args):
        if (args[-1] + 1) % trainer.accumulate_grad_batches == 0:
            torch.cuda.synchronize()
            self._ends.append(time.perf_counter())
            if trainer.global_step == STEPS:
                self._finish(dict(seconds=self._ends[-1] - self._ends[-2]))


class Tally(L.Callback):
    """Counts what each phase of the last step asks of each part of the machine."""

    def __init__(self, finish, card, host):
        self._finish, self._card, self._host, self._phases = finish, card, host, []
        self._stack, self._kernels, self._by_name = contextlib.ExitStack(), None, Counter()

    def _reading(self):
        import drycuda.values

        return drycuda.counters(), self._host.traffic, time.thread_time() - drycuda.values.own_seconds()

    def on_train_batch_start(self, trainer, *_):
        import drycuda.work

        if trainer.global_step == STEPS - 1 and self._kernels is None:
            self._settle(trainer)
            self._kernels = self._stack.enter_context(drycuda.work.kernels())
            self._syncs = self._stack.enter_context(drycuda.stream_syncs())
            self._first = self._last = self._reading()

    def _settle(self, trainer):
        if runtime := getattr(trainer.strategy, "_runtime", None):
            runtime.updater.finish()
            runtime.weights.lane.submit("a reading", lambda: None, None, 10**9).wait()
        return runtime

    def _end_phase(self, trainer, *_):
        if self._kernels is not None:
            self._settle(trainer)
            card, now = self._card, self._reading()
            counts, traffic, thread = (after - before for after, before in zip(now, self._last, strict=True))
            for kernel in self._kernels:
                self._by_name[kernel.name] += kernel.seconds(card.flops, card.bandwidth, self._host.hardware.gain)
            phase = dict(
                device=sum(
                    kernel.seconds(card.flops, card.bandwidth, self._host.hardware.gain) for kernel in self._kernels
                ),
                up=counts.upload_bytes / card.link,
                down=counts.download_bytes / card.link,
                ram=(counts.upload_bytes + counts.download_bytes + traffic) / card.ram,
                thread=thread + counts.launches * LAUNCH_SECONDS,
            )
            self._phases.append(phase)
            self._kernels.clear()
            self._last = self._reading()

    on_before_backward = on_after_backward = _end_phase

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step < STEPS:
            return
        self._end_phase(trainer)
        phases, runtime, counts = self._phases, self._settle(trainer), self._last[0] - self._first[0]
        update = runtime and runtime.governor.update[1]
        if update and update.timing == LATE:
            # The forward starts after the first weights' update, and its last layer after the last one's.
            late, first = phases.pop(), phases[0]
            first["ram"] += late["ram"] + first["device"] / len(runtime.governor.workload().blocks)
            first["start"] = first["device"] + late["device"] + update.first / self._card.ram
            first["thread"] += late["thread"]
        found = dict(phases=phases, seconds=sum(max(phase.values()) for phase in phases), counts=counts._asdict())
        found |= dict(ram=self._host.peak, device=torch.cuda.max_memory_allocated(), kernels=self._by_name)
        self._finish(found | dict(syncs=[place for place in self._syncs if "lightning_megatrain" in place]))


def run(job):
    """Prints the result and ends the process."""

    def finish(found):
        print(json.dumps(found), flush=True)
        os._exit(0)

    harness.use_device("cuda")
    torch.use_deterministic_algorithms(False)  # It fills each new tensor.
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    card, host, watch = card_of(job.card, None, None), None, Stopwatch(finish)
    if harness.is_dry():
        from dry_host import DryHost

        torch.set_num_threads(1)
        gain = card.gain((job.settings or {}).get("matmul", "native"))
        host = DryHost(job.ram * GIB, Hardware(card.flops, card.link, card.ram, bandwidth=card.bandwidth, gain=gain))
        watch = Tally(finish, card, host)
    with host.installed() if host else contextlib.nullcontext():
        settings = harness.AUTO | (job.settings or {}) | dict(device_memory=int(0.97 * memory_of(job)))
        options = dict(precision="bf16-mixed", accumulate_grad_batches=job.micro_batches, gradient_clip_val=1.0)
        if job.settings is None:
            options["plugins"], options["precision"] = PlainPrecision("bf16-mixed", "cuda"), None
        harness.make_trainer(job.settings is not None, settings=settings, callbacks=[watch], **options).fit(
            build(job, host)
        )


class PlainPrecision(L.pytorch.plugins.MixedPrecision):
    """Lightning refuses to clip for a fused optimizer, although without a scaler nothing speaks against it."""

    clip_gradients = L.pytorch.plugins.Precision.clip_gradients


def result(job):
    environment = os.environ | {"DRYCUDA_MEMORY": str(memory_of(job))}
    environment["DRYCUDA_LARGEST_COPY"] = str(max(8 * job.tokens, 2**20))  # The tokens need their values.
    done = subprocess.run(
        [sys.executable, __file__, "--job", json.dumps(job)], env=environment, **harness.CAPTURE | dict(timeout=3600)
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert not any(words in done.stderr for words in ("take the place", "runs eagerly", "faithfully")), done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def layer(name):
    """The device's and the link's time, in a micro-batch that the update leaves alone, if there are several."""
    settings, most, most_launches = LAYERS[name]
    count = 1 if "preset" in settings else 4
    job = Job(
        "Llama 3 8B", "3080" if settings.get("matmul") == "int8" else "4090", 384, 16 * K, count, settings, memory=24
    )
    few, many = (result(job._replace(more_layers=more)) for more in (0, MORE_LAYERS))
    if "phases" not in few:
        seconds = (many["seconds"] - few["seconds"]) / MORE_LAYERS / count
        print(f"one more layer, {name}: {1e3 * seconds:.0f} ms (measured)")
        return []
    chosen, parts = slice(None) if count == 1 else slice(2, 4), ("device", "up", "down")
    times = [sum(max(phase[part] for part in parts) for phase in each["phases"][chosen]) for each in (few, many)]
    total = 1e3 * (times[1] - times[0]) / MORE_LAYERS
    launches = (many["counts"]["launches"] - few["counts"]["launches"]) / count
    print(f"one more layer, {name}: {total:.1f} ms, {launches / MORE_LAYERS:.1f} launches", flush=True)
    return [name] * (total > (most or total) or launches / MORE_LAYERS > (most_launches or launches))


def estimated(job):
    from lightning_megatrain import plan

    sizes = dict(batch_size=job.tokens // LENGTH, length=LENGTH, accumulate=job.micro_batches, efficiency=1)
    sizes["matmul"] = job.settings.get("matmul", "native")
    report = plan(config_of(job), gpu=job.card, host_memory=job.ram * GIB, compile="compile" in job.settings, **sizes)
    return report.presets[job.settings.get("preset", "exact")]


def step(index):
    (job, least), found = ROWS[index], result(ROWS[index][0])
    rate = job.tokens * job.micro_batches / found["seconds"]
    line = f"{index}: {job.model}, {job.card}, {job.settings}: {rate:,.0f} tokens/s"
    if "phases" not in found:
        print(f"{line} (measured on {torch.cuda.get_device_name()})", flush=True)
        return []
    paces = Counter()
    for phase in found["phases"]:
        paces[max(phase, key=phase.get)] += max(phase.values()) / found["seconds"]
    line += f" ({', '.join(f'{part} {share:.0%}' for part, share in paces.most_common())})"
    line += f", {found['ram'] / GIB:.1f} GiB of RAM and {found['device'] / GIB:.1f} on the device"
    stalls = {name: found["counts"][name] for name in ("pageable_copies", "mallocs")} | {"syncs": found["syncs"]}
    missed = rate < least or found["ram"] > job.ram * GIB
    if job.settings is not None and not job.lora:  # Torch's own product for experts waits, before Hopper.
        missed |= any(stalls.values())
        guess = estimated(job)
        line += f"; plan {guess.tokens_per_second / rate - 1:+.0%}{'' if guess.fits else ', and does not fit'}"
        # The thread's time is this machine's, and twice or half that on another.
        missed |= not guess.fits or (abs(guess.tokens_per_second / rate - 1) > 0.1 and paces["thread"] < 0.1)
    print(f"{line}; {stalls}", flush=True)
    return [index] * missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda"])
    parser.add_argument("--layers", nargs="*", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(ROWS)), help="of whole steps, from 0")
    parser.add_argument("--jobs", type=int, default=1, help="dry runs at a time. They slow each other's threads.")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        run(Job(*json.loads(arguments.job)))
    logging.disable(logging.INFO)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = [*pool.map(layer, arguments.layers)], [*pool.map(step, arguments.rows)]
    assert not (missed := [name for part in results for names in part for name in names]), missed
