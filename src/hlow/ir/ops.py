"""The op table. In XLA: HloOpcode. The parsers, the printer, the verifier and the passes read its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from enum import Enum

from hlow.ir.attributes import API_VERSIONS, Attr, Kind
from hlow.ir.cached import cached
from hlow.ir.enums import quick_members
from hlow.ir.records import dataclass
from hlow.ir.shape_inference import collectives, control, elementwise, linalg, movement, reductions
from hlow.ir.shapes import AnyShape

VARIADIC = None


@dataclass(frozen=True, eq=False)
class OpDef:
    text: str
    arity: int | None
    rule: Callable[..., AnyShape]
    attrs: Mapping[str, Attr] = field(default_factory=dict)
    elementwise: bool = False
    commutative: bool = False
    declared: bool = False  # the operands do not settle the result's shape, so the rule is told it
    tuples: bool = False  # an operand may be a tuple or a token
    effect: bool = False
    own: bool = False  # not HLO: only hlow's passes make it
    exact: bool = True  # it has one right answer, so it may be folded while compiling
    cost: int = 0  # roughly, vector instructions for each element

    @cached
    def least_operands(self) -> int:
        """As many as the rule has positional parameters."""
        return self.rule.__code__.co_argcount


def _each(text: str, arity: int, kinds: str, cost: int = 1, *, commutative: bool = False) -> OpDef:
    """An elementwise op whose operands and result are alike; `kinds` are those of `DType`."""
    rule = elementwise.same_shape(kinds)
    return OpDef(text, arity, rule, elementwise=True, commutative=commutative, cost=cost)


def _function(text: str, arity: int, kinds: str, cost: int) -> OpDef:
    """An elementwise op whose last bits may differ between devices."""
    return OpDef(text, arity, elementwise.same_shape(kinds), elementwise=True, exact=False, cost=cost)


def _word(*choices: str) -> Attr:
    return Attr(Kind.WORD, choices=choices)


INT, INTS, COMPUTATION = Attr(Kind.INT), Attr(Kind.INTS), Attr(Kind.COMPUTATION)
NO_INTS, FLAG, TEXT = Attr(Kind.INTS, ()), Attr(Kind.BOOL, False), Attr(Kind.STRING, "")
WINDOW = Attr(Kind.WINDOW, ())

_AXES = {"dimensions": INTS}
_HOST_CALL = {"request": COMPUTATION, "layouts": Attr(Kind.GROUPS, ())}
_REDUCER = {"to_apply": COMPUTATION}
_BRANCHES = {"branch_computations": Attr(Kind.COMPUTATIONS)}
_LOOP = {"condition": COMPUTATION, "body": COMPUTATION}
_PRECISION = {"operand_precision": Attr(Kind.WORDS, ())}
_DOT = {f"{side}_{role}_dims": NO_INTS for side in ("lhs", "rhs") for role in ("batch", "contracting")} | _PRECISION
_BATCH_NORM = {"epsilon": Attr(Kind.FLOAT), "feature_index": INT}
_CHANNEL = {"channel_id": Attr(Kind.INT, -1)}
_GROUPS = _CHANNEL | {"replica_groups": Attr(Kind.GROUPS, ())}
_GLOBAL_GROUPS = _GROUPS | {"use_global_device_ids": FLAG}
_COMPARE = {
    "direction": _word("EQ", "NE", "LT", "LE", "GT", "GE"),
    "type": Attr(Kind.WORD, "", ("", "TOTALORDER")),  # any other type follows from the operands
}
_GATHER = {
    "offset_dims": INTS,
    "collapsed_slice_dims": INTS,
    "start_index_map": INTS,
    "operand_batching_dims": NO_INTS,
    "start_indices_batching_dims": NO_INTS,
    "index_vector_dim": INT,
    "slice_sizes": INTS,
    "indices_are_sorted": FLAG,
}
_SCATTER = {
    "update_window_dims": INTS,
    "inserted_window_dims": INTS,
    "scatter_dims_to_operand_dims": INTS,
    "input_batching_dims": NO_INTS,
    "scatter_indices_batching_dims": NO_INTS,
    "index_vector_dim": INT,
    "indices_are_sorted": FLAG,
    "unique_indices": FLAG,
    "to_apply": COMPUTATION,
}
_CONVOLUTION = {
    "window": WINDOW,
    "dim_labels": Attr(Kind.DIM_LABELS),
    "feature_group_count": Attr(Kind.INT, 1),
    "batch_group_count": Attr(Kind.INT, 1),
} | _PRECISION
_SOLVE = {
    "left_side": FLAG,
    "lower": FLAG,
    "unit_diagonal": FLAG,
    "transpose_a": Attr(Kind.WORD, "NO_TRANSPOSE", ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"), is_always_printed=True),
}
_CUSTOM_CALL = {
    "custom_call_target": Attr(Kind.STRING),
    "operand_layout_constraints": Attr(Kind.SHAPES, ()),
    "custom_call_has_side_effect": FLAG,
    "output_to_operand_aliasing": Attr(Kind.ALIASING, ()),
    "called_computations": Attr(Kind.COMPUTATIONS, ()),
    "api_version": Attr(Kind.WORD, "API_VERSION_ORIGINAL", API_VERSIONS),
    "backend_config": Attr(Kind.CONFIG, ""),
    **_CONVOLUTION,  # XLA's calls of cuDNN describe theirs
    "dim_labels": Attr(Kind.DIM_LABELS, None),
    # Only in a program that is yet to be partitioned.
    "sharding": Attr(Kind.SHARDING, None),
    "num_batch_dims": Attr(Kind.BATCH, 0),  # leading axes of every array, along which it may be split
}
_LIBRARY_CALL = {
    "name": Attr(Kind.WORD),
    "batch": Attr(Kind.INT, 1),
    # Of a factorisation or a solver: see `library_calls.SIGNATURES`.
    "element_type": Attr(Kind.OPAQUE, None),
    "options": Attr(Kind.WORDS, ()),
    **dict.fromkeys("mnkpq", Attr(Kind.INT, 1)),
    # Of an FFT.
    "fft_type": Attr(Kind.WORD, ""),
    "fft_length": NO_INTS,
    "stride": Attr(Kind.INT, 1),
    # Of a GEMM or a convolution that a GPU's library does.
    "description": Attr(Kind.OPAQUE, None),
}


@quick_members
class Op(Enum):
    # Leaves.
    PARAMETER = OpDef("parameter", 0, control.declared, {"number": Attr(Kind.INLINE)}, declared=True)
    CONSTANT = OpDef("constant", 0, movement.constant, {"value": Attr(Kind.INLINE)})
    IOTA = OpDef("iota", 0, movement.iota, {"iota_dimension": INT}, declared=True, cost=1)

    # Arithmetic.
    ADD = _each("add", 2, "psufc", commutative=True)
    SUBTRACT = _each("subtract", 2, "sufc")
    MULTIPLY = _each("multiply", 2, "psufc", commutative=True)
    DIVIDE = _each("divide", 2, "sufc", 8)
    REMAINDER = _each("remainder", 2, "suf", 30)
    MULHI = _each("mulhi", 2, "su", 4, commutative=True)
    MAXIMUM = _each("maximum", 2, "psufc", 2, commutative=True)
    MINIMUM = _each("minimum", 2, "psufc", 2, commutative=True)
    NEGATE = _each("negate", 1, "sufc")
    SIGN = _each("sign", 1, "sufc", 3)
    FLOOR = _each("floor", 1, "f")
    CEIL = _each("ceil", 1, "f")
    ROUND_NEAREST_AFZ = _each("round-nearest-afz", 1, "f", 4)
    ROUND_NEAREST_EVEN = _each("round-nearest-even", 1, "f")
    FMA = _function("fma", 3, "f", 1)  # only XLA's newest releases read it
    # The identity, across which no FMA is contracted. In LLVM: llvm.arithmetic.fence.
    ARITHMETIC_FENCE = OpDef("arithmetic-fence", 1, elementwise.same_shape("f"), elementwise=True, own=True)
    ABS = OpDef("abs", 1, elementwise.real_valued("sufc"), elementwise=True, cost=1)

    # Bits.
    AND = _each("and", 2, "psu", commutative=True)
    OR = _each("or", 2, "psu", commutative=True)
    XOR = _each("xor", 2, "psu", commutative=True)
    NOT = _each("not", 1, "psu")
    SHIFT_LEFT = _each("shift-left", 2, "su")
    SHIFT_RIGHT_ARITHMETIC = _each("shift-right-arithmetic", 2, "su")
    SHIFT_RIGHT_LOGICAL = _each("shift-right-logical", 2, "su")
    POPCNT = _each("popcnt", 1, "su", 8)
    COUNT_LEADING_ZEROS = _each("count-leading-zeros", 1, "su", 12)

    # Functions.
    SQRT = _each("sqrt", 1, "fc", 10)
    RSQRT = _function("rsqrt", 1, "fc", 18)
    CBRT = _function("cbrt", 1, "fc", 40)
    POWER = _function("power", 2, "sufc", 70)
    EXPONENTIAL = _function("exponential", 1, "fc", 18)
    EXPONENTIAL_MINUS_ONE = _function("exponential-minus-one", 1, "fc", 22)
    LOG = _function("log", 1, "fc", 24)
    LOG_PLUS_ONE = _function("log-plus-one", 1, "fc", 30)
    LOGISTIC = _function("logistic", 1, "fc", 28)
    SINE = _function("sine", 1, "fc", 28)
    COSINE = _function("cosine", 1, "fc", 28)
    TAN = _function("tan", 1, "fc", 36)
    TANH = _function("tanh", 1, "fc", 26)
    ATAN2 = _function("atan2", 2, "fc", 40)
    ERF = _function("erf", 1, "f", 30)
    ACOS = _function("acos", 1, "fc", 60)
    ACOSH = _function("acosh", 1, "fc", 60)
    ASIN = _function("asin", 1, "fc", 60)
    ASINH = _function("asinh", 1, "fc", 60)
    ATANH = _function("atanh", 1, "fc", 60)
    COSH = _function("cosh", 1, "fc", 40)
    SINH = _function("sinh", 1, "fc", 40)

    # Elementwise ops that change or mix types.
    COMPARE = OpDef("compare", 2, elementwise.compare, _COMPARE, elementwise=True, cost=1)
    IS_FINITE = OpDef("is-finite", 1, elementwise.is_finite, elementwise=True, cost=2)
    SELECT = OpDef("select", 3, elementwise.select, elementwise=True, cost=1)
    CLAMP = OpDef("clamp", 3, elementwise.clamp, elementwise=True, cost=4)
    COMPLEX = OpDef("complex", 2, elementwise.complex_pair, elementwise=True)
    REAL = OpDef("real", 1, elementwise.real_valued("fc"), elementwise=True)
    IMAG = OpDef("imag", 1, elementwise.real_valued("fc"), elementwise=True)
    CONVERT = OpDef("convert", 1, elementwise.convert, elementwise=True, declared=True, cost=2)
    STOCHASTIC_CONVERT = OpDef("stochastic-convert", 2, elementwise.stochastic_convert, elementwise=True, declared=True)
    # Elementwise only between types of one width; the expand pass leaves no other kind.
    BITCAST_CONVERT = OpDef("bitcast-convert", 1, elementwise.bitcast_convert, elementwise=True, declared=True)
    REDUCE_PRECISION = OpDef(
        "reduce-precision",
        1,
        elementwise.reduce_precision,
        {"exponent_bits": INT, "mantissa_bits": INT},
        elementwise=True,
        cost=8,
    )
    MAP = OpDef("map", VARIADIC, elementwise.mapped, {"dimensions": NO_INTS} | _REDUCER)

    # Movement.
    BROADCAST = OpDef("broadcast", 1, movement.broadcast, _AXES, declared=True)
    RESHAPE = OpDef("reshape", 1, movement.reshape, {"inferred_dimension": Attr(Kind.INT, -1)}, declared=True)
    BITCAST = OpDef("bitcast", 1, movement.bitcast, declared=True)
    TRANSPOSE = OpDef("transpose", 1, movement.transpose, _AXES)
    REVERSE = OpDef("reverse", 1, movement.reverse, _AXES)
    SLICE = OpDef("slice", 1, movement.sliced, {"slice": Attr(Kind.SLICE)})
    PAD = OpDef("pad", 2, movement.pad, {"padding": Attr(Kind.PADDING, ())}, cost=1)
    CONCATENATE = OpDef("concatenate", VARIADIC, movement.concatenate, _AXES, cost=1)
    DYNAMIC_SLICE = OpDef("dynamic-slice", VARIADIC, movement.dynamic_slice, {"dynamic_slice_sizes": INTS})
    DYNAMIC_UPDATE_SLICE = OpDef("dynamic-update-slice", VARIADIC, movement.dynamic_update_slice, cost=4)
    GATHER = OpDef("gather", 2, movement.gather, _GATHER, cost=8)
    SCATTER = OpDef("scatter", VARIADIC, movement.scatter, _SCATTER)
    COPY = OpDef("copy", 1, control.unchanged, tuples=True)

    # Bounded dynamic shapes.
    GET_DIMENSION_SIZE = OpDef("get-dimension-size", 1, movement.get_dimension_size, _AXES)
    SET_DIMENSION_SIZE = OpDef("set-dimension-size", 2, movement.set_dimension_size, _AXES)
    DYNAMIC_RESHAPE = OpDef("dynamic-reshape", VARIADIC, movement.dynamic_reshape, declared=True)

    # Reductions and orderings.
    REDUCE = OpDef("reduce", VARIADIC, reductions.reduce, _AXES | _REDUCER)
    REDUCE_WINDOW = OpDef("reduce-window", VARIADIC, reductions.reduce_window, {"window": WINDOW} | _REDUCER)
    SELECT_AND_SCATTER = OpDef(
        "select-and-scatter",
        3,
        reductions.select_and_scatter,
        {"window": WINDOW, "select": COMPUTATION, "scatter": COMPUTATION},
    )
    SCAN = OpDef(
        "scan",
        VARIADIC,
        reductions.scan,
        _AXES | {"num_carries": INT, "is_reverse": FLAG, "is_associative": FLAG} | _REDUCER,
    )
    # Operands as for reduce. Element i combines the initial value with elements 0 to i (or i to the last).
    CUMULATIVE = OpDef("cumulative", VARIADIC, reductions.cumulative, _AXES | {"is_reverse": FLAG} | _REDUCER, own=True)
    SORT = OpDef("sort", VARIADIC, reductions.sort, _AXES | {"is_stable": FLAG} | _REDUCER)
    TOPK = OpDef("topk", 1, reductions.top_k, {"k": INT, "largest": Attr(Kind.BOOL, True)})
    BATCH_NORM_INFERENCE = OpDef("batch-norm-inference", 5, reductions.batch_norm_inference, _BATCH_NORM)
    BATCH_NORM_TRAINING = OpDef("batch-norm-training", 3, reductions.batch_norm_training, _BATCH_NORM)
    BATCH_NORM_GRAD = OpDef("batch-norm-grad", 5, reductions.batch_norm_grad, _BATCH_NORM)

    # Matmuls, transforms and solvers.
    DOT = OpDef("dot", 2, linalg.dot, _DOT | {"algorithm": Attr(Kind.WORD, "")}, declared=True)
    RAGGED_DOT = OpDef(
        "ragged-dot", 3, linalg.ragged_dot, _DOT | {"lhs_ragged_dims": INTS, "rhs_group_dims": NO_INTS}, declared=True
    )
    CONVOLUTION = OpDef("convolution", 2, linalg.convolution, _CONVOLUTION, declared=True)
    FFT = OpDef("fft", 1, linalg.fft, {"fft_type": _word("FFT", "IFFT", "RFFT", "IRFFT"), "fft_length": INTS})
    CHOLESKY = OpDef("cholesky", 1, linalg.cholesky, {"lower": FLAG})
    TRIANGULAR_SOLVE = OpDef("triangular-solve", 2, linalg.triangular_solve, _SOLVE)
    # Work that a library does, or a kernel that stands in for one, such as LU. The result is a flat tuple.
    LIBRARY_CALL = OpDef("library-call", VARIADIC, control.declared, _LIBRARY_CALL, declared=True, own=True)

    # Random numbers.
    RNG = OpDef("rng", 2, control.rng, {"distribution": _word("rng_uniform", "rng_normal")}, declared=True, effect=True)
    RNG_BIT_GENERATOR = OpDef(
        "rng-bit-generator",
        1,
        control.rng_bit_generator,
        {"algorithm": _word("rng_default", "rng_three_fry", "rng_philox")},
        declared=True,
    )
    RNG_GET_AND_UPDATE_STATE = OpDef("rng-get-and-update-state", 0, control.rng_state, {"delta": INT}, effect=True)

    # Tuples, calls and control flow.
    TUPLE = OpDef("tuple", VARIADIC, control.tupled, tuples=True)
    GET_TUPLE_ELEMENT = OpDef("get-tuple-element", 1, control.tuple_element, {"index": INT}, tuples=True)
    OPT_BARRIER = OpDef("opt-barrier", 1, control.unchanged, tuples=True)
    CALL = OpDef("call", VARIADIC, control.call, _REDUCER, tuples=True)
    # hlow's own fusions have a `FusionKind`. `rows` is not XLA's: it is how many rows a row pipeline has.
    FUSION = OpDef(
        "fusion",
        VARIADIC,
        control.fusion,
        {"kind": Attr(Kind.WORD), "calls": COMPUTATION, "rows": Attr(Kind.INT, 0)},
        tuples=True,
    )
    WHILE = OpDef("while", 1, control.while_loop, _LOOP, tuples=True)
    # A pred picks the first branch when true; an s32 out of range picks the last.
    CONDITIONAL = OpDef("conditional", VARIADIC, control.conditional, _BRANCHES, tuples=True)
    # While, flattened. Both computations take every operand. The body returns a tuple of new values for the
    # leading operands, which is also the result; the others never change. A trip count of -1 is unknown.
    LOOP = OpDef("loop", VARIADIC, control.loop, _LOOP | {"trip_count": Attr(Kind.INT, -1)}, own=True)
    # Conditional, flattened: an s32 choice, then operands that every branch takes. Each returns a flat tuple.
    SWITCH = OpDef("switch", VARIADIC, control.switch, _BRANCHES, own=True)

    # The world outside.
    AFTER_ALL = OpDef("after-all", VARIADIC, control.after_all, tuples=True)
    ADD_DEPENDENCY = OpDef("add-dependency", 2, control.unchanged, tuples=True)
    INFEED = OpDef("infeed", 1, control.infeed, {"infeed_config": TEXT}, declared=True, tuples=True, effect=True)
    OUTFEED = OpDef("outfeed", 2, control.outfeed, {"outfeed_config": TEXT}, tuples=True, effect=True)
    CUSTOM_CALL = OpDef("custom-call", VARIADIC, control.custom_call, _CUSTOM_CALL, declared=True, tuples=True)
    # A custom call or feed, flattened: arrays in, a flat tuple out. `request` is the original instruction,
    # alone in a computation whose parameters are its operands, with their tuples, tokens and layouts.
    # The arrays are transposed into those layouts. Shapes compare without them, so `layouts` keeps CSE honest.
    HOST_CALL = OpDef("host-call", VARIADIC, control.declared, _HOST_CALL, declared=True, own=True)

    # Several devices.
    REPLICA_ID = OpDef("replica-id", 0, collectives.device_number)
    PARTITION_ID = OpDef("partition-id", 0, collectives.device_number)
    ALL_REDUCE = OpDef("all-reduce", VARIADIC, collectives.same_arrays, _GLOBAL_GROUPS | _REDUCER)
    ALL_GATHER = OpDef("all-gather", VARIADIC, collectives.all_gather, _GLOBAL_GROUPS | _AXES, declared=True)
    REDUCE_SCATTER = OpDef(
        "reduce-scatter", VARIADIC, collectives.reduce_scatter, _GLOBAL_GROUPS | _AXES | _REDUCER, declared=True
    )
    ALL_TO_ALL = OpDef("all-to-all", VARIADIC, collectives.all_to_all, _GROUPS | {"dimensions": NO_INTS}, declared=True)
    COLLECTIVE_BROADCAST = OpDef("collective-broadcast", VARIADIC, collectives.same_arrays, _GROUPS)
    COLLECTIVE_PERMUTE = OpDef(
        "collective-permute", VARIADIC, collectives.permute, _CHANNEL | {"source_target_pairs": Attr(Kind.GROUPS)}
    )

    def __init__(self, row: OpDef) -> None:
        self.row = row  # a plain attribute: Enum's `value` is slow to read
        self.text = row.text
        self.elementwise = row.elementwise
        self.callee_attrs = tuple(n for n, a in row.attrs.items() if a.kind in (Kind.COMPUTATION, Kind.COMPUTATIONS))
        self.may_have_effects = row.effect or bool(self.callee_attrs)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__


BY_TEXT = {op.text: op for op in Op}
