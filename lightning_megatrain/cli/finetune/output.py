"""The output folder. An unfinished run keeps its settings and checkpoint there, as docs/finetune.md describes."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...files.atomic import replacing

_FORMAT = 1
_RUN = "unfinished"
_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-*.safetensors", "generation_config.json"),
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json", "adapter/adapter_*"),
)
"""Those that a new model may not write, and that would then be taken for its own."""
_LITTER = {".ds_store", "thumbs.db", "desktop.ini"}


class Output:
    def __init__(self, folder: str, overwrite: bool) -> None:
        """Refuses a folder that holds something else, and changes nothing."""
        if not folder.strip() or "://" in folder:
            raise ValueError(f"--output must be a folder on this machine, but got {folder!r}.")
        self.folder = Path(folder).expanduser()
        self.scratch = self.folder / _RUN
        self.checkpoint, self._manifest = self.scratch / "last.ckpt", self.scratch / "run.json"
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"--output {folder!r} is a file. Name a folder.")
        self.saved: dict[str, Any] | None = None
        """The manifest of the run that is here."""
        self._overwrites = overwrite
        if self._manifest.exists():
            with contextlib.suppress(*[ValueError] * overwrite):
                self.saved = self._read_manifest()
        elif not overwrite and self._has_other_files():
            raise ValueError(
                f"{folder!r} is not empty. Choose another --output, or pass --overwrite to replace its model."
            )

    def _has_other_files(self) -> bool:
        ours = {self.scratch, self.scratch / "lock"}  # A run that was killed early leaves these.
        paths = [path for folder in (self.folder, self.scratch) if folder.is_dir() for path in folder.iterdir()]
        return any(path not in ours and path.name.lower() not in _LITTER for path in paths)

    def _read_manifest(self) -> dict[str, Any]:
        try:
            saved = json.loads(self._manifest.read_bytes())
            version, _, _ = int(saved["format"]), dict(saved["given"]), dict(saved["chosen"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{str(self._manifest)!r} is damaged. Pass --overwrite to start afresh.") from None
        if version > _FORMAT:
            raise ValueError(f"The run in {str(self.folder)!r} is from a later release. Upgrade lightning-megatrain.")
        return saved

    def resumed(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """What the run that is here chose for itself, if it has a checkpoint. One with other settings is in the way."""
        if self.saved is None or not self.checkpoint.exists():
            return None
        for name, value in given.items():
            if (before := self.saved["given"].get(name)) != value:
                if self._overwrites:
                    return None
                flag = f"--{name.replace('_', '-')}"
                had = (
                    f"other {name}"
                    if name in ("data", "settings")
                    else f"no {flag}"
                    if before is None
                    else f"{flag} {before}"
                )
                raise ValueError(
                    f"{str(self.folder)!r} holds an unfinished run with {had}. Repeat its command to resume it, choose "
                    "another --output, or pass --overwrite to discard it."
                )
        return self.saved["chosen"]

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """For one run at a time. One that leaves no checkpoint leaves nothing."""
        was_there = self.folder.exists()
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.scratch / "lock", timeout=0)
            lock.acquire()
        except Timeout:
            raise ValueError(f"Another run is writing to {str(self.folder)!r}.") from None
        except OSError as error:
            raise ValueError(f"Cannot write to {str(self.folder)!r}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()
            if not self.checkpoint.exists():
                with contextlib.suppress(OSError):
                    for path in (self._manifest, self.scratch / "lock"):
                        path.unlink(missing_ok=True)
                    self.scratch.rmdir()
                    if not was_there:
                        self.folder.rmdir()

    def begin(self, given: dict[str, Any], chosen: dict[str, Any]) -> None:
        """Call for a new run, once nothing is left to refuse it."""
        self.checkpoint.unlink(missing_ok=True)
        with replacing(self._manifest) as file:
            file.write(json.dumps({"format": _FORMAT, "given": given, "chosen": chosen}, indent=2).encode())

    @contextlib.contextmanager
    def finishing(self) -> Iterator[Path]:
        """A folder to write the model to. Its files replace those of an earlier model once all are whole."""
        staged = self.scratch / "model"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            yield staged
            new = {path.relative_to(staged) for path in staged.rglob("*") if path.is_file()}
            old = {path.relative_to(self.folder) for pattern in _MODEL_FILES for path in self.folder.glob(pattern)}
            for name in new:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (staged / name).replace(self.folder / name)
            for name in old - new:
                (self.folder / name).unlink()
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        self.checkpoint.unlink(missing_ok=True)

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.scratch).free
