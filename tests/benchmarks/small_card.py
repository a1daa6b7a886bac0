"""Any loss, long contexts and generation on a small card: dry runs at real widths.

``make benchmark-cuda NAME=small_card VALUES=small``. ``roofline.py`` says how a time is worked out.
"""

import argparse
import copy
import gc
import itertools
import logging
import os
import subprocess
import sys
import warnings

import drycuda
import harness
import roofline
import torch
import transformers as T
from logit_losses import LOSSES
from roofline import GIB, LEAN, RECOMPUTE, Job, K

LLAMA, FEW_LAYERS = "Llama 3 8B", 3 - 32
# Each with its card, the card's GiB and its tokens.
CONTEXTS = [("3080", 9.3, 64 * K), ("4090", 23, 192 * K), ("H100", 80, 878 * K)]
# Each with the card's GiB, the settings, a LoRA rank and the bytes of a weight as it travels.
GENERATIONS = [(9.3, {}, None, 2), (23, LEAN, None, 2), (9.3, dict(frozen_weights="int4"), 8, None)]


def losses():
    """The body is tiny, so the peak is the logits' alone."""

    class Recipe(roofline.Quiet):
        def loss(self, batch):
            return LOSSES[name](self.net, self.frozen, batch)

    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
    model = T.LlamaForCausalLM(T.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, use_cache=False, **sizes))
    for name in LOSSES:
        task = Recipe(model, list(torch.randint(128256, (2, 8, 2048))))
        task.frozen = copy.deepcopy(model).requires_grad_(False).eval()
        trainer = harness.make_trainer(
            True, settings=harness.AUTO | dict(device_memory="2.9GiB"), precision="bf16-mixed"
        )
        print(f"{name}: {harness.peak_of(lambda: trainer.fit(task)) / GIB:.2f} GiB", flush=True)  # noqa: B023
        gc.collect()


def contexts():
    from lightning_megatrain import plan

    for card, memory, tokens in CONTEXTS:
        job = Job(LLAMA, card, 1024, tokens, 1, LEAN, None, FEW_LAYERS, tokens, memory)
        found = roofline.result(job)
        sizes = dict(gpu=card, device_memory=int(memory * GIB), length=tokens, batch_size=1, efficiency=1)
        few, whole = (
            plan(roofline.config_of(job._replace(more_layers=more)), host_memory=ram * GIB, **sizes).presets["lean"]
            for more, ram in ((FEW_LAYERS, 1024), (0, 1024))
        )
        print(
            f"{tokens // K}k tokens on {memory} GiB: {found['device'] / GIB:.1f} GiB on the device, and "
            f"{found['seconds']:.1f} s. plan: {few.device_bytes / GIB:.1f} GiB and "
            f"{tokens / few.tokens_per_second:.1f} s, and with all layers {whole.host_bytes / GIB:.0f} GiB of RAM",
            flush=True,
        )
        assert few.fits and whole.fits


def chunks():
    """Both recompute, and the update is left out."""
    for tokens in (16 * K, 64 * K):
        times = []
        for setting in ("never", "always"):
            settings = RECOMPUTE | dict(chunk_blocks=setting)
            jobs = (Job(LLAMA, "4090", 384, tokens, 1, settings, None, more, tokens, 80) for more in (-30, -28))
            few, many = (sum(phase["device"] for phase in roofline.result(job)["phases"]) for job in jobs)
            times.append(1e3 * (many - few) / 2)
        print(f"one more layer, {tokens // K}k tokens: {times[0]:.0f} ms whole, {times[1]:.0f} in chunks", flush=True)
        assert times[1] <= 1.1 * times[0]


def generation():
    for index, (memory, *_) in enumerate(GENERATIONS):
        environment = os.environ | {"DRYCUDA_MEMORY": str(int(memory * GIB))}
        subprocess.run([sys.executable, __file__, "--generation", str(index)], env=environment, check=True)


def generate(memory, settings, lora, itemsize):
    """Llama 3 8B with all its layers, inside ``training_step``."""
    from dry_host import DryHost

    from lightning_megatrain.estimates.cards import card_of
    from lightning_megatrain.planning.cost import Hardware

    def mark(_, scores):
        marks.append(drycuda.counters().upload_bytes)
        return scores

    def loss(batch):
        prompt, options = batch["input_ids"][:, :64], dict(do_sample=False, eos_token_id=None, use_cache=True)
        marks.clear()
        task.net.generate(prompt, max_new_tokens=5, logits_processor=[mark], **options)
        if task.global_step == 1:
            each = max(after - before for before, after in itertools.pairwise(marks))
            missing = max(size - 0.97 * memory * GIB, 0)
            print(f"{memory} GiB, {settings}: {each / 1e6:,.1f} MB for each token; {missing / 1e6:,.1f} do not fit")
            sys.stdout.flush()
            os._exit(each > 1.1 * missing)
        return task.net(**batch).loss

    card, marks, job = card_of("4090", None, None), [], Job(LLAMA, "4090", 256, 2 * K, 1, settings, lora)
    host = DryHost(job.ram * GIB, Hardware(card.flops, card.link, card.ram, bandwidth=card.bandwidth))
    with host.installed():
        task = roofline.build(job, host)
        task.loss = loss
        size = (itemsize or 0.57) * sum(p.numel() for name, p in task.named_parameters() if "embed" not in name)
        harness.make_trainer(True, settings=harness.AUTO | settings, precision="bf16-mixed").fit(task)


PARTS = {each.__name__: each for each in (losses, contexts, chunks, generation)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda"])
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--generation", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    harness.use_device("cuda")
    torch.use_deterministic_algorithms(False)  # It fills each new tensor.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if arguments.generation is not None:
        generate(*GENERATIONS[arguments.generation])
    for name in arguments.parts:
        PARTS[name]()
