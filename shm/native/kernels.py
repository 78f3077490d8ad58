"""Make a Python function callable from compiled code.

numba's `register_jitable` does that too, but optimises and emits machine code for each function
with all of its callees, so the worker loop's leaves are compiled a dozen times over. Here only an
entry point is optimised and emitted, which takes a fraction of the time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def kernel(function: FunctionT) -> FunctionT:
    """Mark a function that compiled code calls, with positional arguments."""

    class Typer(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], _keywords: dict[str, Any]) -> Any:
            return _compile(function, tuple(map(types.unliteral, arguments))).signature

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = _compile(function, signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)

    infer_global(function, types.Function(Typer))
    lower_builtin(function, types.VarArg(types.Any))(emit_call)
    return function


@functools.cache
def _compile(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.nrt = False  # Without its runtime numba counts no references and allocates nothing.
    flags.error_model = "numpy"
    flags.no_rewrites = True  # They fuse array expressions, which kernels have none of.
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    context = cpu_target.target_context
    library = _LinkOnlyLibrary(context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, arguments, None, flags, {}, library
    )
