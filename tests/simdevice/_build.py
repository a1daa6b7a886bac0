"""Compiles the C++ half of the device on first use and loads it."""

import hashlib
import os
import shutil
import sysconfig
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("simdevice.cpp")


def load_extension() -> None:
    """Load the library from the cache (``$SIMDEVICE_BUILD_DIR``), building it first if it is not there."""
    root = Path(os.environ.get("SIMDEVICE_BUILD_DIR") or Path.home() / ".cache" / "simdevice")
    # Keyed by content, not by timestamps, so a cache restored in CI stays valid for a fresh checkout.
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]
    directory = root / f"torch-{torch.__version__}-{digest}"
    library, complete = directory / "simdevice.so", directory / "complete"
    if complete.exists():
        torch.ops.load_library(str(library))
        return

    # pip puts ninja beside the interpreter, which is not on the PATH unless the environment is activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    for tool in (os.environ.get("CXX", "c++").split()[0], "ninja"):
        if shutil.which(tool) is None:
            raise RuntimeError(
                f"The simulated device needs a C++20 compiler and ninja, and '{tool}' was not found. Install it "
                "(Debian: apt-get install g++ ninja-build), or run `pytest --device cuda` or `pytest --device cpu`."
            )

    from torch.utils import cpp_extension  # Slow to import, and needed only here.

    directory.mkdir(parents=True, exist_ok=True)
    cpp_extension.load(
        library.stem, [str(_SOURCE)], extra_cflags=["-O1"], build_directory=str(directory), is_python_module=False
    )
    complete.touch()
