"""Checks of the fused kernels that need a process of their own. test_fused.py runs them."""

import functools
import itertools
import logging
import sys
from unittest import mock

import harness
import torch
import triton
from architectures import ModelTask, llama, text
from torch.utils._pytree import tree_leaves

from lightning_megatrain.kernels import codecs, folding, fused, loss, muon, newton_schulz, on_triton, quantizing

KERNELS = {
    each for module in (codecs, folding, loss, muon, newton_schulz, quantizing) for each in vars(module).values()
    if isinstance(each, fused.Fused)
}  # fmt: skip
FLOATS = torch.float32, torch.bfloat16, torch.float16
PACKED = codecs.INT8, codecs.INT4, codecs.LOG8


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def recoding(to, of, count, seed):
    """Sizes over forty octaves, zeros of both signs, and what is not finite."""
    values = normal(count) * (normal(count // 32 + 1) * 7).exp2().repeat_interleave(32)[:count]
    values[count // 2 : count // 2 + 40], values[3::211] = 0, -0.0
    values[130:131], values[200:201] = torch.nan, -torch.inf
    target = torch.zeros(to.size(count), dtype=torch.uint8, device="cuda").view(to.dtype or torch.uint8)
    return target, to, of.encode(values, None).view(of.dtype or torch.uint8), of, count, seed


def calls(dtypes):
    for packed, dtype in itertools.product(PACKED, dtypes):
        yield codecs.recode, recoding(codecs.PLAIN[dtype], packed, 2500, None)
        for count, seed in ((31, None), (4321, 2**32 - 5)):
            yield codecs.recode, recoding(packed, codecs.PLAIN[dtype], count, seed)
    yield codecs.recode, recoding(codecs.BF16, codecs.FP32, 2049, 3)
    for norms, limit in ((normal(3, 1500), 2.0), (normal(1), 0.0), (normal(1), 1e3), (normal(5) * torch.nan, 2.0)):
        yield folding.weighed, (norms, normal().abs(), 0.7, limit)
    for dtype in dtypes:
        for factor, switch in ((None, True), (normal(), False), (normal() * 0, True)):
            gradient = normal(2, 70, 33, dtype=dtype).mT * (torch.inf if factor == 0 else 1)
            yield muon.advanced, (normal(2, 33, 70), gradient, factor, -0.5, 0.05, switch, switch)
        logits = normal(4, 4100, dtype=dtype) * 9
        logits[0, :4096] = -torch.inf
        yield loss.log_sums, (logits,)
        target = torch.tensor([4099, 0, 2048, -7], device="cuda")
        yield loss.to_loss_gradient, (logits.clone(), logits.float().logsumexp(1), target, normal(1).expand(4))
        yield loss.add_product, (normal(24, 8), normal(16, 24, dtype=dtype).T, normal(16, 8, dtype=dtype))
    yield muon.unit_rows, (normal(2, 3, 1500)[:, :, 7:] * normal(2, 3, 1).relu(), 5, 1e-4)
    for size in (16, 256, 304, 400):  # From one tile to four.
        x, square = normal(2, 144, size, dtype=torch.float16).mT, normal(2, size, size, dtype=torch.float16)
        yield newton_schulz.symmetric, (x, x.mT, 0.5, square + square.mT, 2.0, x @ x.mT if size > 256 else None, 0.25)
    for kind, dtype in itertools.product(quantizing.TOP, dtypes):
        values, groups = (
            (normal(5, 2100) * normal(5, 2100).exp()).to(dtype),
            torch.tensor([1, 0, 0, 1, 1], device="cuda"),
        )
        values[2] = 0
        sums = (values.float() * 99).to(quantizing.sums_like(values.new_empty(0, dtype=kind)).dtype)
        yield quantizing.transposed, ((normal(2, 130, 140) * 20).to(kind),)
        yield quantizing.by_columns, (values.view(150, 70), kind, None, 1)
        yield (
            quantizing.by_columns,
            (values.view(-1)[:10368].view(96, 108), kind, groups[:3].repeat_interleave(32) * 2, 3),
        )
        for factors in ((None, None), (normal(2100), None), (normal(2, 2100), groups)):
            yield quantizing.by_rows, (values, kind, *factors)
            yield quantizing.rescaled, (sums, normal(5), *factors, dtype)


def values():
    seen = set()
    for kernel, ours in calls(FLOATS):
        theirs = [each.clone() if isinstance(each, torch.Tensor) else each for each in ours]
        assert kernel.is_fused(*ours), kernel.name
        results = map(tree_leaves, ([kernel.kernel(*ours), ours], [kernel.reference(*theirs), theirs]))
        for actual, expected in zip(*results, strict=True):
            assert not isinstance(expected, torch.Tensor) or fused.agree(actual, expected), (kernel.name, ours[1:])
        seen.add(kernel)
    assert seen == KERNELS
    spoilt = normal(3, 32)
    spoilt[0, 0], spoilt[1, 1] = torch.nan, -torch.inf
    for _, scales in (
        quantizing.by_rows.kernel(spoilt, torch.int8, None, None),
        quantizing.by_columns.kernel(spoilt, torch.int8, None, 1),
    ):
        assert scales.isfinite().tolist()[:3] == [False, False, True]


def training():
    """With SGD, the fused loss against plain Lightning. Under `lean`, all kernels against their references."""
    build = lambda *given: ModelTask(  # noqa: E731
        llama(vocab_size=1100, num_hidden_layers=1, tie_word_embeddings=False), text(2, 2, 64, 1100), *given
    )
    with mock.patch("lightning_megatrain.rows.fused_loss._CHUNKS", 2):
        harness.both_ways(functools.partial(build, harness.sgd))
        assert all(loss.to_loss_gradient.verdicts.values()) and loss.to_loss_gradient.verdicts
        options = dict(settings=dict(preset="lean"), precision="bf16-mixed", gradient_clip_val=0.1)
        ours = harness.train(build, True, **options)
        assert all(
            each.verdicts and all(each.verdicts.values()) for each in KERNELS if each.name not in vars(quantizing)
        )
        with mock.patch.dict("os.environ", MEGATRAIN_TRITON="0"):
            reference = harness.train(build, True, **options)
    harness.assert_same(ours.record["notes"], reference.record["notes"], dict(rtol=1e-3, atol=0))
    assert harness.distance(ours, reference, build) < 0.05  # Now and then a weight rounds the other way.


def compiling(capability):
    target = triton.backends.compiler.GPUTarget("cuda", int(capability), 32)
    compiled, compile_kernel = set(), triton.compiler.compile
    for function in vars(on_triton).values():
        getattr(function, "__dict__", {}).get("device_caches", {}).clear()  # Each remembers its card.

    def noting(source, *args, **kwargs):
        kernel = compile_kernel(source, *args, **kwargs)
        assert kernel.metadata.target == target and kernel.asm["cubin"] and kernel.metadata.shared <= 64 * 1024
        compiled.add(kernel.name)
        return kernel

    with (
        mock.patch.object(type(triton.runtime.driver.active), "get_current_target", lambda _: target),
        mock.patch.object(triton.compiler, "compile", noting),
        mock.patch.object(triton.compiler.CompiledKernel, "run", property(lambda _: lambda *_: None)),
    ):
        for kernel, args in calls(FLOATS[1:2] if target.arch >= 80 else FLOATS[2:]):
            if kernel is not newton_schulz.symmetric or target.arch >= 80:
                kernel.kernel(*args)
    left_out = {"add_product", "symmetric"} if target.arch < 80 else {"add_product"}
    assert compiled == {f"_{each.name}" for each in KERNELS if each.name not in left_out}, compiled


if __name__ == "__main__":
    logging.basicConfig()
    harness.use_device("cuda")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, _, argument in (each.partition("=") for each in sys.argv[1:]):
        globals()[name](*filter(None, [argument]))
