"""Protection of existing files: a command replaces only the unmodified files that it wrote.

Each output directory has a manifest with one JSON line per write: `[name, command, checksum]`. The last line for a name
applies. The manifest is append-only, so concurrent commands can share a directory.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from edgecount.utils.errors import InputError

MANIFEST_NAME = ".edgecount-outputs"
_PENDING = "pending"  # the checksum of a file that is being written
_ABSENT = "absent"

FileState = Literal["absent", "unmodified", "modified", "foreign"]


def check_outputs(
    directory: Path, names: Iterable[str], command: str, *, inputs: Iterable[Path] = (), option: str = "--out"
) -> None:
    """Check that `command` may write `names` in `directory`. Writes nothing; call it before any work is done.

    Args:
        inputs: Files that the command reads. They are never replaced, even if the command wrote them.
        option: The option that sets the output path, for the error message.

    Raises:
        InputError: A file exists and is an input, was not written by `command`, or was modified afterwards.
    """
    states = get_file_states(directory, names, command)
    check_not_inputs([directory / name for name in states], inputs, option)
    for name, state in states.items():
        if state in ("modified", "foreign"):
            cause = "was modified after edgecount wrote it" if state == "modified" else f"is not an output of {command}"
            raise InputError(f"{directory / name}: {cause}, and would be overwritten; move it, or change {option}")


def check_not_inputs(output_paths: Iterable[Path], inputs: Iterable[Path], option: str = "--out") -> None:
    """Raise InputError if one of `output_paths` is the same file as one of `inputs`."""
    existing_paths = [path for path in output_paths if path.exists()]
    for input_path in inputs if existing_paths else ():
        if input_path.exists() and any(map(input_path.samefile, existing_paths)):
            raise InputError(f"{input_path}: is an input, and would be overwritten; change {option}")


@contextmanager
def record_outputs(directory: Path, names: Iterable[str], command: str, *, option: str = "--out") -> Iterator[None]:
    """Check `names` as `check_outputs` does, and record the files that the block writes as outputs of `command`.

    The directory is created. If the process is killed inside the block, the same command can still replace the files.
    """
    names = list(names)
    check_outputs(directory, names, command, option=option)
    directory.mkdir(parents=True, exist_ok=True)
    _append_entries(directory, command, dict.fromkeys(names, _PENDING))
    try:
        yield
    finally:
        with suppress(OSError):  # on a full disk the entries stay pending
            adopt_outputs(directory, names, command)


def adopt_outputs(directory: Path, names: Iterable[str], command: str) -> None:
    """Record the current content of `names` as written by `command`, without a check."""
    _append_entries(directory, command, {name: _compute_checksum(directory / name) for name in names})


def get_file_states(directory: Path, names: Iterable[str], command: str) -> dict[str, FileState]:
    """Return the state of each name. A file is "foreign" if the manifest does not list it as written by `command`."""
    entries = read_manifest(directory)
    states: dict[str, FileState] = {}
    for name in names:
        writer, checksum = entries.get(name, (None, _ABSENT))
        if not os.path.lexists(directory / name):
            states[name] = "absent"
        elif writer != command or checksum == _ABSENT:
            states[name] = "foreign"
        elif checksum in (_PENDING, _compute_checksum(directory / name)):
            states[name] = "unmodified"
        else:
            states[name] = "modified"
    return states


def read_manifest(directory: Path) -> dict[str, tuple[str, str]]:
    """Return the command and the checksum of each recorded name."""
    path = directory / MANIFEST_NAME
    entries = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, TypeError):  # a line that a power cut truncated
            name, command, checksum = json.loads(line)
            entries[name] = command, checksum
    return entries


def _append_entries(directory: Path, command: str, checksums: Mapping[str, str]) -> None:
    lines = "".join(f"\n{json.dumps([name, command, checksum])}" for name, checksum in checksums.items())
    with (directory / MANIFEST_NAME).open("ab", buffering=0) as manifest:
        manifest.write(lines.encode())
        if _PENDING in checksums.values():  # the entry must be durable before the file is
            os.fsync(manifest.fileno())


def _compute_checksum(path: Path) -> str:
    if not path.is_file():
        return _ABSENT
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
