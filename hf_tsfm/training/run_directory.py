"""A run's directory, which can be resumed after an interruption at any point. See docs/run-directories.md."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.utils import gather_object
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from .. import models
from ..hub.card_metadata import METADATA_FILE
from ..hub.cards import CARD_FILE
from ..models.configuration_base import VOCABULARY_FILE
from ..utils.digests import compute_file_digest
from ..utils.files import TEMPORARY_PREFIX, atomic_write
from ..utils.messages import format_list, warn_user
from .distributed import run_on_main_process
from .history import CURVES_FILE, STATE_FILE

FORMAT_VERSION = 2
RECORD_FILE, MANIFEST_FILE, CONFIG_FILE = "run.json", "complete.json", "config.json"
ADAPTER_DIRECTORY, CANDIDATES_DIRECTORY, PENDING_DIRECTORY = "adapter", "candidates", "pending-overwrite"
RESULT_NAMES = (CONFIG_FILE, "model.safetensors", STATE_FILE, CURVES_FILE, METADATA_FILE, ADAPTER_DIRECTORY)
# Format 1 did not list a run's files. Its model code has these names.
FORMAT_1_CODE_PATTERN = re.compile(
    r"((configuration|modeling|timesfm)_(autoformer|base|cats|decomposition|dlinear|features|fedformer|naive|nhits"
    r"|patchtst|tft|timesfm|window|layers|network|passes)|attention|decomposition|dropout|fast_linear|features"
    r"|forecast_mixin|google_checkpoints|histories|losses|outputs|patching|patchtst_extensions|pipeline_series"
    r"|product_kernels|quantiles|scaling|tft_layers|trained_product)\.py"
)
LOCK_TIMEOUT_SECONDS = 1


class RunRecord(BaseModel):
    """The content of run.json. `identity` holds the settings and data digests; `files` names what the run wrote."""

    format_version: int = FORMAT_VERSION
    identity: dict[str, Any] = {}
    overwrite: bool = False
    finished: bool = False
    files: list[str] = []


class RunDirectory:
    """Every process of a launch may read. Only the main process calls the methods that write.

    `work_path` holds the current run's record, checkpoints and candidates. It is `path`, except while a run overwrites
    another: then it is a subdirectory, and the previous run stays intact until the new result is complete.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = self.work_path = Path(path).expanduser()

    @contextmanager
    def lock(self, identity: dict[str, Any], overwrite: bool, extendable: Collection[str] = ()) -> Iterator[None]:
        """Reserve the directory for the run with `identity`. Every process calls this.

        `extendable` names the limits in `identity` that may be raised, which continues even a finished run.
        """
        file_lock = FileLock(self.path / ".lock", timeout=LOCK_TIMEOUT_SECONDS)
        requested = RunRecord(identity=json.loads(json.dumps(identity)), overwrite=overwrite)
        try:
            run_on_main_process(lambda: self._acquire_lock(file_lock))
            self.work_path = run_on_main_process(lambda: self._start_run(requested, extendable))
            if not all(gather_object([(self.path / RECORD_FILE).exists()])):
                raise ValueError(f"Some machines cannot read output_dir={self.path}. Use a shared file system.")
            yield
        except ValueError:
            if self.is_overwriting and not any(self.work_path.rglob("*.safetensors")):
                shutil.rmtree(self.work_path, ignore_errors=True)
            raise
        finally:
            file_lock.release()

    @property
    def is_overwriting(self) -> bool:
        return self.work_path != self.path

    @property
    def finished(self) -> bool:
        """Whether the directory holds the result of the current run, and not of one that it overwrites or extends."""
        record = read_run_record(self.work_path)
        return record is not None and record.finished

    def get_checkpoint_path(self, step: int) -> Path:
        return self.work_path / f"checkpoint-{step}"

    def get_saved_steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, in ascending order."""
        return [step for step in self._list_steps() if (self.get_checkpoint_path(step) / MANIFEST_FILE).exists()]

    def commit_checkpoint(self, step: int, kept_steps: Collection[int]) -> None:
        """Write the manifest of a checkpoint, and only then remove the checkpoints outside `kept_steps`."""
        checkpoint = self.get_checkpoint_path(step)
        # It can hold a token and local paths, and nothing reads it.
        (checkpoint / "training_args.bin").unlink(missing_ok=True)
        files = _flush_files(checkpoint)
        manifest = {file.relative_to(checkpoint).as_posix(): compute_file_digest(file) for file in files}
        _write_text(checkpoint / MANIFEST_FILE, json.dumps(manifest, indent=2))
        self.remove_checkpoints(kept_steps={step, *kept_steps})

    def remove_incomplete_checkpoint(self, step: int) -> None:
        if step not in self.get_saved_steps():
            shutil.rmtree(self.get_checkpoint_path(step), ignore_errors=True)

    def remove_damaged_checkpoints(self) -> None:
        """Remove the checkpoints that have no manifest, or whose files differ from it."""
        saved_steps = self.get_saved_steps()
        intact_steps = [step for step in saved_steps if _matches_manifest(self.get_checkpoint_path(step))]
        for step in sorted({*saved_steps} - {*intact_steps}):
            warn_user(f"{self.get_checkpoint_path(step)} is damaged and is discarded. Its steps are trained again.")
        self.remove_checkpoints(intact_steps)

    def remove_checkpoints(self, kept_steps: Collection[int] = ()) -> None:
        for step in set(self._list_steps()) - set(kept_steps):
            (self.get_checkpoint_path(step) / MANIFEST_FILE).unlink(missing_ok=True)
            shutil.rmtree(self.get_checkpoint_path(step))

    @contextmanager
    def write_result(self) -> Iterator[Path]:
        """Yield a staging directory, whose content replaces the previous result once it is complete."""
        record, previous = (read_run_record(path) or RunRecord() for path in (self.work_path, self.path))
        try:
            with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=self.path) as directory:
                yield (staging_directory := Path(directory))
                _flush_files(staging_directory)
                # config.json is removed first and added last, so a mixture of two results never loads.
                old_names = sorted({*previous.files, METADATA_FILE}, key=lambda name: name != CONFIG_FILE)
                new_names = sorted(_list_names(staging_directory), key=lambda name: name == CONFIG_FILE)
                self._validate_ownership(new_names, [*old_names, STATE_FILE, CURVES_FILE])
                record.finished, record.files = False, sorted({*old_names, *new_names})
                self._adopt_record(record)
                for name in old_names:
                    _remove_path(self.path / name)
                for name in new_names:
                    (staging_directory / name).replace(self.path / name)
            record.finished, record.files = True, sorted({*new_names, METADATA_FILE})
            self._adopt_record(record)
        except (OSError, SafetensorError) as error:
            raise self.create_write_error(error) from error

    def contains_model(self, model_path: Path) -> bool:
        """Whether `model_path` is this directory, or a subdirectory that a run writes."""
        model_path, path = model_path.expanduser().resolve(), self.path.resolve()
        if not (model_path.is_dir() and model_path.is_relative_to(path)):
            return False
        name = "".join(model_path.relative_to(path).parts[:1])
        return name in ("", ADAPTER_DIRECTORY, CANDIDATES_DIRECTORY) or name.startswith(
            ("checkpoint-", PENDING_DIRECTORY)
        )

    def describe_last_checkpoint(self) -> str:
        steps = self.get_saved_steps()
        return f"The last good checkpoint is {self.get_checkpoint_path(steps[-1])}." if steps else "No step was saved."

    def create_write_error(self, cause: Exception) -> OSError:
        return OSError(
            f"Could not write to {self.path}; is the disk full? ({cause}) {self.describe_last_checkpoint()} "
            "Free some space, and run the same command to resume."
        )

    def _acquire_lock(self, file_lock: FileLock) -> None:
        if self.path.is_file():
            raise ValueError(f"output_dir={self.path} is a file. A run needs a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            file_lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another run is using {self.path}. Wait for it, stop it, or choose another output_dir. "
                "Killing `accelerate launch` can leave its processes running."
            ) from None

    def _start_run(self, requested: RunRecord, extendable: Collection[str]) -> Path:
        """Record the run, and return its `work_path`."""
        pending_path = self.path / PENDING_DIRECTORY
        previous, pending = read_run_record(self.path), read_run_record(pending_path)
        # A saved model includes its code, which must not replace a user's file of the same name.
        names = [
            *RESULT_NAMES,
            VOCABULARY_FILE,
            *(file.name for file in Path(models.__file__).parent.glob("[!_]*.py")),
        ]
        if previous is None:
            names += [CANDIDATES_DIRECTORY, PENDING_DIRECTORY, CARD_FILE]
            names += [f"checkpoint-{step}" for step in self._list_steps()]
            previous = requested
        self._validate_ownership(names, previous.files)
        for temporary_directory in self.path.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(temporary_directory)
        is_same_run = not _describe_changes(previous.identity, requested.identity)
        if pending and pending.identity == requested.identity and (requested.overwrite or not is_same_run):
            return pending_path
        # If an interrupted run began with this very call, it is resumed despite `overwrite`.
        if requested.overwrite and not (is_same_run and previous.overwrite and not previous.finished):
            _remove_path(pending_path)
            pending_path.mkdir()
            self._write_record(requested, pending_path)
            return pending_path
        if changes := _describe_changes(previous.identity, requested.identity, extendable):
            raise ValueError(
                f"{self.path} holds a run with other data or settings ({format_list(changes)}). "
                "Pass --overwrite to replace it, or choose another output_dir."
            )
        if not (previous.finished and is_same_run):
            requested.overwrite = previous.overwrite
            requested.files = sorted({*previous.files, STATE_FILE, CURVES_FILE, METADATA_FILE})
            self._write_record(requested, self.path)
        return self.path

    def _adopt_record(self, record: RunRecord) -> None:
        """Write `record` into `path`. An overwriting run's checkpoints and candidates replace the previous ones."""
        pending_path, self.work_path = self.work_path, self.path
        if pending_path != self.path:
            self.remove_checkpoints()
            _remove_path(self.path / CANDIDATES_DIRECTORY)
        self._write_record(record, self.path)
        if pending_path != self.path:
            for path in [*pending_path.glob("checkpoint-*"), *pending_path.glob(CANDIDATES_DIRECTORY)]:
                path.replace(self.path / path.name)
            shutil.rmtree(pending_path)

    def _validate_ownership(self, names: Collection[str], owned_names: Collection[str]) -> None:
        if conflicts := [name for name in names if name not in owned_names and os.path.lexists(self.path / name)]:
            raise ValueError(
                f"{self.path} holds files that no run wrote and that this run would replace "
                f"({format_list(conflicts)}). Move them, or choose another output_dir."
            )

    def _write_record(self, record: RunRecord, directory: Path) -> None:
        try:
            _write_text(directory / RECORD_FILE, record.model_dump_json(indent=2))
        except OSError as error:
            raise self.create_write_error(error) from error

    def _list_steps(self) -> list[int]:
        matches = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", name) for name in _list_names(self.work_path))
        return sorted(int(match[1]) for match in matches if match)


def read_run_record(directory: Path) -> RunRecord | None:
    """Return the record of the run in `directory`, migrated to the current format, or None if there is no run."""
    if not (file := directory / RECORD_FILE).exists():
        return None
    try:
        record = RunRecord.model_validate_json(file.read_bytes())
        is_valid = "format_version" in record.model_fields_set
    except ValidationError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"{file} is damaged, or no run wrote it. Choose another output_dir, or empty this one.")
    if record.format_version > FORMAT_VERSION:
        raise ValueError(f"{file} has format {record.format_version}; this version reads up to {FORMAT_VERSION}.")
    names = _list_names(directory)
    if record.format_version == 1:
        record.files = [name for name in names if name in RESULT_NAMES or FORMAT_1_CODE_PATTERN.fullmatch(name)]
        record.format_version, record.finished = FORMAT_VERSION, True
    # A listed name is only ever an entry of this directory, never a path outside it.
    record.files = [name for name in record.files if name in names]
    record.finished &= CONFIG_FILE in names
    return record


def _describe_changes(
    previous: dict[str, Any], requested: dict[str, Any], extendable: Collection[str] = ()
) -> list[str]:
    """Describe each entry that differs, except for `extendable` limits that were raised."""
    changes = []
    for name in sorted(previous.keys() | requested.keys()):
        old, new = previous.get(name), requested.get(name)
        if old != new and not (name in extendable and old and new and new > old):
            changes.append(f"{name} changed" if isinstance(old, dict | list) else f"{name} was {old}")
    return changes


def _matches_manifest(checkpoint: Path) -> bool:
    """Compare each file with its digest, or with its size in format 1."""
    try:
        manifest = json.loads((checkpoint / MANIFEST_FILE).read_bytes())
        return all(
            expected == (compute_file_digest(file) if isinstance(expected, str) else file.stat().st_size)
            for file, expected in ((checkpoint / name, value) for name, value in manifest.items())
        )
    except (FileNotFoundError, ValueError):
        return False


def _list_names(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir()]


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")
        _flush_files(temporary_path.parent)


def _flush_files(directory: Path) -> list[Path]:
    """Force every file under `directory` to disk, and return their paths."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    for file in files:
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    return files
