"""Score candidates with a network of one hidden layer. `scripts/scorer/fit.py` fits it."""

import json
from pathlib import Path
from typing import Annotated, Any, Final

import numpy as np
from llvmlite import ir
from numba.core import types

from ngramd.daemon.drafters.suffix.evidence import EVIDENCE_LEN, SITUATION_LEN, Evidence, Situation
from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.memory import address_of
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.native.vectors import call_llvm, load_vector, splat

WEIGHTS_PATH: Final = Path(__file__).with_name("weights.json")
HIDDEN_LEN: Final = 32

_FLOAT_BYTES: Final = 4
_HIDDEN: Final = ir.VectorType(ir.FloatType(), HIDDEN_LEN)
_PARTIAL_SUMS: Final = 4  # So that an addition need not wait for the one before it.


@struct
class Scorer(Struct):
    # A row for each input.
    evidence_weights: Annotated[list[float], EVIDENCE_LEN * HIDDEN_LEN]
    situation_weights: Annotated[list[float], SITUATION_LEN * HIDDEN_LEN]
    hidden_bias: Annotated[list[float], HIDDEN_LEN]
    output_weights: Annotated[list[float], HIDDEN_LEN]
    # Scratch.
    situation_sums: Annotated[list[float], HIDDEN_LEN]
    sums: Annotated[list[float], HIDDEN_LEN]


def load_weights(scorer: Scorer, weights: dict[str, Any] | None = None) -> None:
    """The fitted ones, unless others are given."""
    for name, values in (weights or json.loads(WEIGHTS_PATH.read_text())).items():
        getattr(scorer, name)[:] = np.ravel(values).tolist()


@kernel
def set_situation(scorer: Scorer, situation: Situation) -> None:
    weights, bias = address_of(scorer.situation_weights), address_of(scorer.hidden_bias)
    _layer(address_of(scorer.situation_sums), bias, weights, address_of(situation), SITUATION_LEN)


@kernel
def score(scorer: Scorer, evidence: Evidence) -> float:
    """The logarithm of the candidate's odds against the next token being no candidate."""
    weights, start = address_of(scorer.evidence_weights), address_of(scorer.situation_sums)
    _layer(address_of(scorer.sums), start, weights, address_of(evidence), EVIDENCE_LEN)
    return _rectified_dot(address_of(scorer.sums), address_of(scorer.output_weights))  # type: ignore[no-any-return]


@primitive
def _layer(_typer: Any, _sums: Any, _start: Any, _weights: Any, _inputs: Any, count: Any) -> Any:
    """sums = start + inputs @ weights, at addresses."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        sums, start, weights, inputs, _ = arguments
        partial = [load_vector(builder, start, _HIDDEN)] + [_HIDDEN(-0.0)] * (_PARTIAL_SUMS - 1)
        for index in range(count.literal_value):
            offset = index * _FLOAT_BYTES
            value = load_vector(builder, builder.add(inputs, inputs.type(offset)), ir.FloatType())
            row = builder.add(weights, weights.type(offset * HIDDEN_LEN))
            terms = [splat(builder, value, HIDDEN_LEN), load_vector(builder, row, _HIDDEN)]
            name = f"llvm.fmuladd.v{HIDDEN_LEN}f32"
            partial.append(call_llvm(builder, name, _HIDDEN, [*terms, partial.pop(0)]))
        while len(partial) > 1:
            partial.append(builder.fadd(partial.pop(0), partial.pop(0)))
        builder.store(partial[0], builder.inttoptr(sums, _HIDDEN.as_pointer()), align=_FLOAT_BYTES)

    return types.void(*[types.int64] * 4, count), emit


@primitive
def _rectified_dot(_typer: Any, _sums: Any, _weights: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        sums, weights = (load_vector(builder, address, _HIDDEN) for address in arguments)
        hidden = builder.select(builder.fcmp_ordered(">", sums, _HIDDEN(0.0)), sums, _HIDDEN(0.0))
        name = f"llvm.vector.reduce.fadd.v{HIDDEN_LEN}f32"
        terms = builder.fmul(hidden, weights)
        return call_llvm(builder, name, ir.FloatType(), [ir.FloatType()(-0.0), terms], ("reassoc",))

    return types.float32(types.int64, types.int64), emit
