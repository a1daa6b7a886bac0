"""Chooses the stages for this machine, and runs them in turn."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from . import report
from .stage import ROOT, run

GIB = 2**30
BENCH = "import sys; from lightning_megatrain.cli.main import main; sys.exit(main())"
# The share of the time by which each stage ends. What one does not use goes to the next.
TESTS_END, BENCH_END = 0.34, 0.62
LEAST_FOR_MORE = 45
"""Seconds, for each further benchmark."""


def parse(argv):
    parser = argparse.ArgumentParser(prog="gpu-check", description="Test and benchmark on this machine's GPU.")
    add = parser.add_argument
    add("--device", choices=["cuda", "sim"], default="cuda", help="sim rehearses on the simulated device")
    add("--report", type=Path, default=ROOT / "gpu-check.md", help="where to write it (default: gpu-check.md)")
    add("--seconds", type=float, default=570, help="the time for all stages together (default: 570)")
    add("--tests", nargs="+", default=[], metavar="PATH", help="run only these tests")
    add("--params", help="the benchmark's model (default: chosen from the GPU's memory and the free RAM)")
    return parser.parse_args(argv)


def bench_flags(machine, params=None):
    """The peers take up to 32 bytes of RAM a parameter, and training in place needs more than the GPU has."""
    if machine["device"] == "simulated":
        return ["--accelerator", "simdevice.accelerator.SimAccelerator", "--params", params or "2M", "--length", 32]
    memory = machine["device_free"]
    count = min(machine["ram_free"] // 32, memory // 14, 8 * 10**9)
    batch, accumulate = (8, 1) if memory > 36 * GIB else (4, 1) if memory > 9 * GIB else (1, 4)
    model = ["--accelerator", "cuda", "--params", params or f"{max(count // 10**6, 1)}M"]
    return [*model, "--length", 2048, "--batch-size", batch, "--accumulate", accumulate, "--steps", 3]


def further_benchmarks(machine):
    """Of megatrain alone, most important first. Each has a title, its settings and its flags."""
    yield "Benchmark with compile", {"compile": True}, []
    quantized = [
        (f"Benchmark with compile and {name}", {"compile": True, "matmul": name}, []) for name in machine["formats"]
    ]
    yield from quantized[:1]
    if machine["device"] == "simulated":
        size, length = "2M", 256
    else:  # The layers' inputs take about as much RAM as the model's state.
        size = f"{min(machine['ram_free'] // 64 // 10**6, 500)}M"
        length = 65536 if machine["device_free"] > 9 * GIB else 16384
    flags = ["--params", size, "--length", length, "--batch-size", 1, "--accumulate", 1, "--steps", 1]
    yield "Benchmark with a long context", {"chunk_blocks": "always"}, flags
    yield from quantized[1:]


def pytest_command(machine, arguments, outcomes):
    command = [sys.executable, "-m", "pytest", "--device", arguments.device, "-q", "--tb=short"]
    command += [
        "-p",
        "gpu_check.order",
        "-p",
        "gpu_check.outcomes",
        f"--outcomes={outcomes}",
        "--continue-on-collection-errors",
    ]
    # These install the package and run this check.
    command += ["--ignore=tests/test_package.py", "--ignore=tests/cli/test_gpu_check.py"]
    workers = min(machine["cores"], machine["ram_free"] // (3 * GIB), machine["device_free"] // (2 * GIB), 16)
    if machine["versions"]["pytest-xdist"] and workers > 1:
        command += ["-n", workers, "--maxschedchunk", 2]  # Larger shares would undo the order.
    return command + arguments.tests


def private_builds(folder):
    """A copy of torch's built extensions. A build that is cut off leaves a lock, on which later ones wait for ever."""
    built = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions")
    with contextlib.suppress(OSError):
        shutil.copytree(built, folder / "builds", ignore=shutil.ignore_patterns("lock"))
    return str(folder / "builds")


def stages(machine, arguments, start, folder):
    """Yields each stage's section of the report, and whether the stage found nothing wrong."""
    outcomes = folder / "outcomes.jsonl"
    stage = run(pytest_command(machine, arguments, outcomes), start + TESTS_END * arguments.seconds)
    yield report.tests(stage, outcomes)

    variables = {"OMP_NUM_THREADS": str(machine["threads"])}
    if machine["versions"]["deepspeed"]:
        variables["TORCH_EXTENSIONS_DIR"] = private_builds(folder)

    def bench(title, deadline, *flags, is_optional=False):
        results = folder / f"{title}.json"
        command = [sys.executable, "-c", BENCH, "bench", *bench_flags(machine, arguments.params), *flags]
        stage = run([*command, "--save", results], deadline, **variables)
        section, is_sound = report.bench(title, stage, results)
        return section, is_sound or (is_optional and stage.code is None)

    yield bench("Benchmark", start + BENCH_END * arguments.seconds)
    for title, settings, flags in further_benchmarks(machine):
        if (end := start + arguments.seconds) - time.monotonic() < LEAST_FOR_MORE:
            yield f"## {title}\n\nNot started: under {LEAST_FOR_MORE} s were left.", True
        else:
            (config := folder / "settings.json").write_text(json.dumps(settings))
            yield bench(title, end, *flags, "--config", config, "--contenders", "megatrain", is_optional=True)


def main(argv=None):
    arguments, start = parse(argv), time.monotonic()
    probe = run([sys.executable, "-m", "gpu_check.machine", arguments.device], start + arguments.seconds)
    if probe.code != 0:
        reason = "the machine did not answer in time" if probe.code is None else probe.output.strip()
        print(f"gpu-check: {reason.rpartition(chr(10))[2]}", file=sys.stderr)
        return 2
    machine = json.loads(next(line for line in probe.output.splitlines() if line.startswith('{"device"')))
    sections, sound = [report.heading(machine)], True

    def write(ending):
        arguments.report.write_text("\n\n".join([*sections, ending]) + "\n", encoding="utf-8")

    unfinished = "The check was stopped here."
    try:
        write(unfinished)
    except OSError as error:
        print(f"gpu-check: cannot write {arguments.report}: {error.strerror}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        for section, passed in stages(machine, arguments, start, Path(folder)):
            sections.append(section)
            sound &= passed
            write(unfinished)
            print(": ".join(section.removeprefix("## ").split("\n\n")[:2]), flush=True)
    write(f"{'Nothing' if sound else 'Something'} failed. The check took {time.monotonic() - start:.0f} s.")
    print(f"The report is in {arguments.report}")
    return int(not sound)
