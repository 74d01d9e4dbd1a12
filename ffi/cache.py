"""The folder of compiled libraries, which any number of processes may fill at once."""

import hashlib
import os
import platform
import shutil
import struct
import tempfile
import uuid
from pathlib import Path

import jaxlib

from pallas_ops.ffi import compiler
from pallas_ops.ffi.compiler import BuildError


def folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    chosen = os.environ.get("PALLAS_OPS_CACHE") or caches / "pallas-ops"
    return Path(os.path.expanduser(chosen)).absolute()


def path_of(source: Path, architecture: str) -> Path:
    """Where the library belongs. nvcc is no part of the key, so a full cache needs none."""
    texts = [file.read_bytes() for file in (source, *sorted(source.parent.glob("*.cuh")))]
    key = repr((texts, compiler.FLAGS, jaxlib.__version__, platform.machine()))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return folder() / f"{source.stem}-{architecture}-{digest}.so"


def is_built(source: Path, architecture: str) -> bool:
    """Whether the library is there and matches its checksum. Loading a damaged one can crash."""
    library = path_of(source, architecture)
    checksum = library.with_suffix(".sha256")
    try:
        return (
            _checksum(library) == checksum.read_bytes() if checksum.exists() else _is_whole(library)
        )
    except OSError:
        return False


def build(source: Path, architecture: str) -> Path:
    """The library, compiled unless it is there and intact. It appears whole or not at all."""
    import fcntl  # Not at the top, since the references also run on Windows.

    library = path_of(source, architecture)
    try:
        if not is_built(source, architecture):
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Released however the process ends.
                if not is_built(source, architecture):
                    _compile_and_publish(source, architecture, library)
    except OSError as error:
        raise BuildError(
            f"{library.name} cannot be built in {library.parent}: {error}. PALLAS_OPS_CACHE picks "
            "another folder"
        ) from error
    return library


def _compile_and_publish(source: Path, architecture: str, library: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch) / library.name
        compiler.compile_library(source, architecture, compiled)
        staged = library.with_suffix(f".{uuid.uuid4().hex}")
        with compiled.open("rb") as original, staged.open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
    library.with_suffix(".sha256").write_bytes(_checksum(staged))
    staged.replace(library)


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """Whether an ELF file reaches the end of its last table. Version 0.1.0 wrote no checksum."""
    data = library.read_bytes()
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return False
    start, size, count = struct.unpack_from("<Q10xHH", data, 40)
    return len(data) >= start + size * count
