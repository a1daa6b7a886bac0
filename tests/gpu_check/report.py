"""The report's sections, in Markdown."""

import collections
import contextlib
import datetime
import json
import shlex
import subprocess

from .stage import ROOT

FAILURES_IN_FULL = 25


def gib(size):
    return f"{size / 2**30:.2f} GiB"


def table(*rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)


def tail(text, lines=40):
    return "````\n" + "\n".join(line[:300] for line in text.strip().splitlines()[-lines:]) + "\n````"


def commit():
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=5).strip()
    return "unknown"


def heading(machine):
    title = "# GPU check"
    if machine["device"] == "simulated":
        title += " (simulated)\n\nA rehearsal on the simulated device. No figure here is a GPU's."
    facts = table(
        ("Date", f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"),
        ("Commit", commit()),
        ("Device", f"{machine['device']}, {gib(machine['device_free'])} free of {gib(machine['device_total'])}"),
        ("8-bit products", ", ".join(machine["formats"]) or "none"),
        ("Host", f"{machine['processor']}, {machine['cores']} cores, {gib(machine['ram_free'])} of RAM free"),
        ("System", machine["system"]),
        ("Versions", ", ".join(f"{name} {version or 'absent'}" for name, version in machine["versions"].items())),
    )
    return f"{title}\n\n{facts}"


def status(stage):
    if stage.code is None:
        return f"Cut off at its deadline, after {stage.seconds:.0f} s."
    return f"Ended with exit code {stage.code} after {stage.seconds:.0f} s."


def read_outcomes(path):
    """Each test's last outcome and its detail."""
    outcomes = {}
    for line in path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else ():
        entry = json.loads(line)
        if entry["outcome"] == "collected":
            outcomes = dict.fromkeys(entry["detail"], ("not reached", "")) | outcomes
        else:
            outcomes[entry["test"]] = entry["outcome"], entry["detail"]
    return outcomes


def tests(stage, path):
    """The section, and whether nothing failed. A test that was cut off or lacks a library did not fail."""
    found = collections.defaultdict(dict)
    for test, (outcome, detail) in read_outcomes(path).items():
        found[outcome][test] = detail
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in sorted(found.items())) or "No test ran"
    parts = ["## Tests", f"{status(stage)} {counts}.", f"`python {shlex.join(stage.command[1:])}`"]
    files = collections.Counter(test.partition("::")[0] for test in found["not reached"])
    lists = {
        "Failed": [f"`{test}`" for test in found["failed"]],
        "Cut off": [f"`{test}`" for test in found["cut off"]],
        "Not reached": [f"{count} in `{file}`" for file, count in files.items()],
        "Not run for lack of a library": [f"`{test}`: {name}" for test, name in found["lacks a library"].items()],
    }
    parts += [f"### {title}\n\n- " + "\n- ".join(items) for title, items in lists.items() if items]
    parts += [f"### `{test}`\n\n{tail(text)}" for test, text in list(found["failed"].items())[:FAILURES_IN_FULL]]
    ended_well = stage.code in (0, None) or (stage.code == 1 and found["lacks a library"] and not found["cut off"])
    if not (ended_well and found["passed"]):
        parts += ["### Output", tail(stage.output, 15)]
    return "\n\n".join(parts), bool(ended_well and found["passed"] and not found["failed"])


def bench(title, stage, path):
    """The section, and whether megatrain finished and no losses disagree."""
    results = {}
    with contextlib.suppress(OSError, ValueError):
        results = json.loads(path.read_text())
    parts = [f"## {title}", status(stage), f"`megatrain {shlex.join(stage.command[3:-2])}`"]
    if results:
        tokens = results["accumulate"] * results["batch_size"] * results["length"]
        parts.append(f"{results['parameters']:,} parameters, {tokens:,} tokens a step, {results['precision']}.")
        columns = ("Contender", "Tokens/s", "Peak device memory", "Host bytes per parameter", "Last loss", "Notes")
        parts.append(table(columns, *(row(name, results) for name in results["contenders"] if name != "host_kernel")))
        if "ratio" in (kernel := results.get("host_kernel", {})):
            suffix = "_parameters_per_second"
            rates = [f"{key.removesuffix(suffix)} {rate / 1e6:,.0f}M" for key, rate in kernel.items() if suffix in key]
            parts.append(f"Host AdamW on {kernel['threads']} threads, in parameters/s: {', '.join(rates)}.")
        parts.append(f"<details><summary>All figures</summary>\n\n````json\n{lines(results)}\n````\n\n</details>")
    if stage.code != 0 and stage.output.strip():
        parts += ["### Output", tail(stage.output)]
    finished = "losses" in results.get("megatrain", {}) and not results["agreement"]["disagree"]
    return "\n\n".join(parts), stage.code in (0, None) and finished


def lines(results):
    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()) + "\n}"


def row(name, results):
    run = results.get(name, {"error": "cut off or not reached"})
    notes = ["with activation checkpointing"] if run.get("activation_checkpointing") else []
    if "losses" not in run:
        return name, *"----", "; ".join([run.get("error") or f"skipped: {run['skipped']}", *notes])
    agreement = results["agreement"]
    if name in agreement["differences"]:
        verdict = "DISAGREE with" if name in agreement["disagree"] else "agree with"
        notes.append(f"losses {verdict} {agreement['reference']}'s ({agreement['differences'][name]:.1e})")
    speed, device, host = run["tokens_per_second"], run["peak_device_bytes"], run["host_bytes_per_parameter"]
    return name, f"{speed:,.0f}", gib(device), f"{host:.1f}", f"{run['last_loss']:.4f}", "; ".join(notes)
