"""The folder of compiled libraries, which any number of processes may fill at once."""

import hashlib
import os
import platform
import shutil
import tempfile
import uuid
from pathlib import Path

import jaxlib

from pallas_ops.ffi import compiler
from pallas_ops.ffi.compiler import BuildError


def folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("PALLAS_OPS_CACHE") or caches / "pallas-ops").absolute()


def path_of(source: Path, architecture: str) -> Path:
    """Where the library belongs. nvcc is no part of the key, so a full cache needs none."""
    texts = [file.read_bytes() for file in (source, *sorted(source.parent.glob("*.cuh")))]
    key = repr((texts, compiler.FLAGS, jaxlib.__version__, platform.machine()))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return folder() / f"{source.stem}-{architecture}-{digest}.so"


def build(source: Path, architecture: str) -> Path:
    """The library, compiled unless it is there. It appears whole or not at all."""
    import fcntl  # Not at the top, since the references also run on Windows.

    library = path_of(source, architecture)
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # Released however the process ends.
                if not library.exists():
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
    staged.replace(library)
