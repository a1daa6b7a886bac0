"""A container's memory limit, from Linux's control groups of either version."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_VERSIONS = {  # The limits, the usage, and the prefix of the statistics that include the children.
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def room(root: Path = Path("/")) -> int | None:
    """What this process may still take before it meets a limit. None if there is none."""
    return min(_rooms(root), default=None)


def _rooms(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        version = "memory" if "memory" in controllers.split(",") else controllers
        if version not in _VERSIONS:
            continue
        limits, usage, prefix = _VERSIONS[version]
        group = Path(name.lstrip("/"))
        # A parent's limit counts too. Inside a container, the top folder may be the group itself.
        for folder in (root / "sys/fs/cgroup" / version / each for each in (group, *group.parents)):
            for limit in limits:
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    most, used = (int((folder / file).read_text()) for file in (limit, usage))
                    yield max(most - used + _cached(folder, prefix), 0)


def _cached(folder: Path, prefix: str) -> int:
    """Pages of files count as used, but the system drops them before it would kill."""
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(statistics.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
