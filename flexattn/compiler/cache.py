"""Generated source lives in files named by their content, where Triton, tracebacks and users can read it."""

import functools
import hashlib
import importlib.util
import os
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any


def cache_folder() -> Path:
    if chosen := os.environ.get("FLEXATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flexattn"


@functools.cache
def load_source(text: str) -> ModuleType:
    name = f"flexattn_generated_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    path = cache_folder() / f"{name}.py"
    try:
        if not path.is_file() or path.read_bytes() != text.encode():
            _write(path, text)
    except OSError as error:
        raise OSError(
            error.errno,
            f"flexattn cannot keep its generated source in {path.parent} ({error.strerror}); "
            "set FLEXATTN_CACHE_DIR to a folder that it may write to",
        ) from error
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)  # atomic, so another process sees all of it or none
    finally:
        draft.unlink(missing_ok=True)


def settle_key(function: Any, seen: set[int] | None = None) -> None:
    """Have Triton hash a kernel's helpers before the kernel.

    Its key for a function covers a helper's constants only if that helper was hashed earlier. The key would depend on
    which kernels the process had already run, and another process would miss the disk cache.
    """
    seen = set() if seen is None else seen
    if hasattr(type(function), "cache_key") and id(function) not in seen:
        seen.add(id(function))
        for name in function.fn.__code__.co_names:  # which include its attributes' names, and so maybe its own
            settle_key(function.fn.__globals__.get(name), seen)
        _ = function.cache_key


def trust_constants(kernel: Any) -> None:
    """At every launch Triton would check that none of the kernel's global constants has changed, at 5 µs each."""
    kernel.used_global_vals = {}


@functools.cache
def library_digest() -> str:
    """Changes with the library's source, which `torch.compile`'s caches do not look at."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]
