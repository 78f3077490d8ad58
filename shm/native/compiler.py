"""Compile kernels and entry points, and cache the result.

A kernel is a function that compiled code calls, an entry point is one that Python calls, and a
primitive is one that is written in LLVM IR.

numba's `register_jitable` would optimise and emit machine code for each kernel with all of its
callees, so the worker loop's leaves would be compiled a dozen times over. Here only an entry point
is optimised and emitted. That overrides two private methods, so pyproject.toml bounds numba.
"""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar, cast, get_args

import numba
from llvmlite import ir
from numba.core import cgutils, compiler, config, errors, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from ngramd.shm.log import logger

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Without its runtime, numba counts no references and allocates nothing behind our back. It has no
# public option for that.
_OPTIONS: Final = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED: Final[set[Callable[..., Any]]] = set()


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Holds a kernel's IR for its callers to link, and neither optimises nor emits it."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def kernel(function: FunctionT) -> FunctionT:
    """Mark a function that compiled code calls, with positional arguments."""
    _make_callable(
        function,
        lambda arguments: _compile_kernel(function, arguments).signature,
        functools.partial(_emit_call, function),
    )
    return function


def inlined_kernel(function: FunctionT) -> FunctionT:
    """Mark a hot kernel that must be inlined, even if LLVM finds it too large."""
    _INLINED.add(function)
    return kernel(function)


def switch(kernels: Mapping[int, Callable[..., Any]]) -> Callable[..., Any]:
    """Return a kernel `(number, ...)` that calls `kernels[number]`, or gives 0 if there is none."""

    def call(number: int, *arguments: Any) -> Any:
        return kernels[number](*arguments) if number in kernels else 0

    def find_signature(arguments: tuple[Any, ...]) -> Any:
        compiled = [_compile_kernel(one, arguments[1:]) for one in kernels.values()]
        results = [one.signature.return_type for one in compiled]
        return cpu_target.typing_context.unify_types(*results)(types.int64, *arguments[1:])

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result_type = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once(builder, result_type, zfill=True)
        after = builder.append_basic_block()
        jump = builder.switch(arguments[0], after)
        for number, one in kernels.items():
            case = builder.append_basic_block()
            jump.add_case(number, case)
            builder.position_at_end(case)
            own = _compile_kernel(one, signature.args[1:]).signature
            value = _emit_call(one, context, builder, own, arguments[1:])
            value = context.cast(builder, value, own.return_type, signature.return_type)
            builder.store(value, result)
            builder.branch(after)
        builder.position_at_end(after)
        return builder.load(result)

    _make_callable(call, find_signature, emit)
    return call


class Call(NamedTuple):
    """One call of a primitive, at the point where numba emits it."""

    context: Any
    builder: Any
    signature: Any


def primitive(typing: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that emits LLVM IR into a numba intrinsic, which compiled code can call.

    `typing` is a numba signature, or a function from the arguments' types to one. The decorated
    function receives a `Call`, and then the arguments. Each is an LLVM value, except that one whose
    type in the signature is a literal comes as the Python constant.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)  # numba matches a call's arguments against the parameters of `emit`.
        def define(_typing_context: Any, *argument_types: Any) -> Any:
            signature = typing(*argument_types) if callable(typing) else typing

            def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                arguments = (
                    kind.literal_value if isinstance(kind, types.Literal) else value
                    for kind, value in zip(signature.args, values, strict=True)
                )
                return emit(Call(context, builder, signature), *arguments)

            return signature, lower

        return cast(Callable[..., Any], intrinsic(prefer_literal=True)(define))

    return decorate


def call_llvm(
    builder: Any, name: str, result: Any, operands: list[Any], fastmath: tuple[str, ...] = ()
) -> Any:
    """Emit a call of one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, operands, fastmath=fastmath)


def compile_entry(function: FunctionT, nogil: bool = False) -> FunctionT:
    """Compile a function for Python to call, or load it from the cache.

    Each parameter is an int64, unless it is annotated as a `PyObject`. The result skips numba's
    dispatcher, which saves its type checks and means that no later call can compile anything.
    """
    return cast(FunctionT, _compile_entry(function, nogil).entry_point)


def compile_callback(function: FunctionT) -> tuple[FunctionT, int]:
    """Compile an entry point that runs without the GIL. Return it, and its address for C code."""
    compiled = _compile_entry(function, nogil=True, is_callback=True)
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)
    return compiled.entry_point, address


def _make_callable(
    function: Callable[..., Any],
    find_signature: Callable[[tuple[Any, ...]], Any],
    emit: Callable[..., Any],
) -> None:
    """Teach numba how to type and emit a call of `function`."""

    class Typer(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], _keywords: dict[str, Any]) -> Any:
            return find_signature(tuple(map(types.unliteral, arguments)))

    infer_global(function, types.Function(Typer))
    lower_builtin(function, types.VarArg(types.Any))(emit)


def _emit_call(
    function: Callable[..., Any], context: Any, builder: Any, signature: Any, arguments: Any
) -> Any:
    compiled = _compile_kernel(function, signature.args)
    context.add_linking_libs([compiled.library])
    return context.call_internal(builder, compiled.fndesc, signature, arguments)


@functools.cache
def _compile_kernel(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, dict(_OPTIONS, nopython=True))
    flags.no_rewrites = True  # They fuse array expressions, which kernels have none of.
    flags.no_compile = flags.no_cpython_wrapper = True
    context = cpu_target.target_context
    library = _LinkOnlyLibrary(context.codegen(), function.__name__)
    flags.forceinline = function in _INLINED
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, arguments, None, flags, {}, library
    )


@functools.cache
def _compile_entry(function: Callable[..., Any], nogil: bool, is_callback: bool = False) -> Any:
    if config.DISABLE_JIT:
        raise RuntimeError("ngramd cannot run with NUMBA_DISABLE_JIT set")
    hints = (parameter.annotation for parameter in inspect.signature(function).parameters.values())
    arguments = tuple((get_args(hint) or [types.int64])[-1] for hint in hints)
    jit = numba.njit(nogil=nogil, **_OPTIONS | {"no_cfunc_wrapper": not is_callback})
    try:
        _compile_through_cache(dispatcher := jit(function), arguments)
    except (OSError, RuntimeError) as error:
        logger.info("compiling %s without a cache: %s", function.__name__, error)
        (dispatcher := jit(function)).compile(arguments)
    return dispatcher.overloads[arguments]


def _compile_through_cache(dispatcher: Any, arguments: tuple[Any, ...]) -> None:
    users_folder = config.CACHE_DIR
    root = Path(users_folder or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "ngramd" / _SOURCE_DIGEST
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # numba would fall back to a folder with no digest.
        raise PermissionError(f"{folder} is not writable")
    config.CACHE_DIR = str(folder)
    try:
        dispatcher.enable_caching()
    finally:
        config.CACHE_DIR = users_folder
    try:
        dispatcher.compile(arguments)
    except errors.NumbaError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise anything.
        logger.warning("compiling %s again: its cache failed (%r)", dispatcher.__name__, error)
        dispatcher.recompile()  # This empties the function's cache.
        dispatcher.compile(arguments)


def _digest_source() -> str:
    """Name the cache's folder after all the source, as numba misses changes in a callee's file."""
    digest = hashlib.sha256(f"{numba.__version__} {config.BOUNDSCHECK}".encode())
    for package in ("shm", "daemon"):
        for path in sorted((Path(__file__).parents[2] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# This runs on import, because by the first compile an upgrade may have replaced the files.
_SOURCE_DIGEST: Final = _digest_source()
