"""How kernels are compiled and cached."""

import functools
import hashlib
import inspect
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar, cast

import numba
from numba.core import config, types
from numba.extending import intrinsic

from ngramd.shm.log import logger
from ngramd.shm.native.kernels import kernel as kernel

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Without its runtime numba counts no references and allocates nothing behind our back.
_OPTIONS: Final = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SHM_FOLDER: Final = Path(__file__).parents[1]


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a numba intrinsic: a function that types a call and emits LLVM for it."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(definition))


def compile_entry(function: FunctionT, *arguments: types.Type, nogil: bool = False) -> FunctionT:
    """Compile a function for Python to call, or load it from the cache.

    The result skips numba's dispatcher, which saves its type checks and means that no later
    call can compile anything. The caller must pass exactly these types.
    """
    return cast(FunctionT, _compile_once(function, arguments, nogil))


@functools.cache
def _compile_once(function: Callable[..., Any], arguments: tuple[Any, ...], nogil: bool) -> Any:
    if config.DISABLE_JIT:
        raise RuntimeError("ngramd cannot run with NUMBA_DISABLE_JIT set")
    jit = numba.njit(nogil=nogil, **_OPTIONS)
    try:
        dispatcher = jit(function)
        _enable_cache(dispatcher, Path(inspect.getfile(function)).parent)
        return dispatcher.compile(arguments)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        logger.info("compiling %s without a cache: %s", function.__name__, error)
        return jit(function).compile(arguments)


def _enable_cache(dispatcher: Any, source_folder: Path) -> None:
    """numba misses changes in a callee's file, so each state of the source gets its own folder."""
    users_folder = config.CACHE_DIR
    root = Path(users_folder or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "ngramd" / _digest_source(source_folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # numba would fall back to a folder with no digest.
        raise PermissionError(f"{folder} is not writable")
    config.CACHE_DIR = str(folder)
    try:
        dispatcher.enable_caching()
    finally:
        config.CACHE_DIR = users_folder


@functools.cache
def _digest_source(source_folder: Path) -> str:
    digest = hashlib.sha256(f"{numba.__version__} {config.BOUNDSCHECK}".encode())
    for path in sorted({*_SHM_FOLDER.rglob("*.py"), *source_folder.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
