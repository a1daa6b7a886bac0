"""Runs one command until a deadline, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Stage:
    command: list[str]
    seconds: float
    code: int | None
    """None if it was cut off."""
    output: str


def run(command, deadline, **variables):
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"} | variables
    command, start, code = list(map(str, command)), time.monotonic(), None
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        streams = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(max(deadline - start, 0))
        finally:
            _end(process)
        log.seek(0)
        return Stage(command, time.monotonic() - start, code, log.read())


def _end(process):
    """The group is the one made for this command, so it holds the command and its workers and nothing else."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
