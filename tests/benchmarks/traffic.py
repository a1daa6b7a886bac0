"""The figures behind tests/engine/test_traffic.py: what a Llama step costs on the simulated device."""

import harness

if __name__ == "__main__":
    harness.use_device("sim")
    import simdevice
    from engine.test_traffic import TOKENS, build, measure, per_parameter

    link, module = 25e9, build()
    simdevice.configure(link_bytes_per_second=link, flops_per_second=link * TOKENS / 2, memory_bytes_per_second=1e15)
    ours, plain = measure(True, module, gradient_clip_val=1.0), measure(False)
    print(f"uploaded per parameter: {per_parameter(ours.upload_bytes, module):.2f} bytes")
    print(f"downloaded per parameter: {per_parameter(ours.download_bytes, module):.2f} bytes")
    print(f"FLOPs: {ours.flops / plain.flops:.3f} times plain")
    print(f"step at twice the tokens that hide an upload: {ours.elapsed_seconds / ours.compute_seconds:.3f} of compute")
    for depth in (3, 12):
        trainer = harness.make_trainer(True, precision="bf16-mixed")
        print(f"device peak at depth {depth}: {harness.peak_of(lambda t=trainer, d=depth: t.fit(build(d))):,} bytes")
