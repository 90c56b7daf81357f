"""Running a generic program: a list of steps, each of which calls a generic kernel on strided arrays.

A generic kernel does one op on one row, whose length and strides are data. It is known by its name, and is compiled
when a program first needs it. The steps are the program's first constant, and all its other constants are the second.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

from hlow.backends.cpu.runtime.abi import RunStatus, Slot
from hlow.ir import Node, Op, Shape
from hlow.ir.dtypes import BY_TEXT, S64, U64, DType
from hlow.ir.ops import BY_TEXT as OPS
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, addresses_of
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

ARRAYS = 4  # of a step: the one that it writes, and then those that it reads
SCRATCH, DATA, FIRST_INPUT = range(3)  # the numbers of a program's memories. The outputs follow the inputs

# The kernels that are not elementwise ops of HLO's, and what each does for element `i`.
COPY = "copy"  # out[i] = x[i]
COUNT = "count"  # out[i] = i
OFFSET = "offset"  # out[i] = y[i] + clamp(0, x[i], limit) * stride, where z is the limit and the stride
TAKE = "take"  # out[i] = x[i], moved by y[i] bytes
PUT = "put"  # out[i], moved by y[i] bytes = x[i]


class Header(Struct):
    step_count = Field()
    input_count = Field()
    output_count = Field()


class Step(Struct):
    kernel = Field()  # its place among the program's kernels
    rank = Field()
    arrays = Bytes(ARRAYS * 2 * WORD)  # for each, its memory's number and its offset there
    axes = Bytes(0)  # the outermost first. The last is the row


class Axis(Struct):
    count = Field()
    strides = Bytes(ARRAYS * WORD)  # in bytes


def kernel_name(op: str, lanes: int, dtypes: Sequence[DType], attrs: object = None) -> str:
    """A kernel of several lanes needs a row of at least so many, and reads a whole vector wherever an operand is."""
    return json.dumps([op, lanes, [dtype.text for dtype in dtypes], attrs])


def load(kernels: Sequence[str]) -> list[int]:
    """The address of a generic program's `run`, and then of each of its kernels.

    A vector kernel does enough on each trip to be left unoptimised, which compiles it in a third of the time.
    """
    addresses_of(_run_steps, *[_kernel(name) for name in kernels if _is_scalar(name)], optimise=True, apart=True)
    return addresses_of(_run_steps, *map(_kernel, kernels), apart=True)


@functools.cache
def _is_scalar(name: str) -> bool:
    return bool(json.loads(name)[1] == 1)


def _run_steps(k: RuntimeFunction, context: Value, inputs: Value, outputs: Value, scratch: Value) -> Word:
    constants, kernels = (k.load(context + slot * WORD) for slot in (Slot.CONSTANTS, Slot.IMPORTS))
    header = Header(k.load(constants))
    memories = k.stack(header.input_count + header.output_count + FIRST_INPUT)
    k.store(memories + SCRATCH * WORD, scratch)
    k.store(memories + DATA * WORD, k.load(constants + WORD))
    k.call("memcpy", memories + FIRST_INPUT * WORD, inputs, header.input_count * WORD)
    k.call("memcpy", memories + (header.input_count + FIRST_INPUT) * WORD, outputs, header.output_count * WORD)
    place = k.variable(header.address + Header.nbytes)
    with k.loop(0, header.step_count):
        step = Step(place.get())
        pairs = [step.arrays + 2 * i * WORD for i in range(ARRAYS)]
        arrays = [k.load(memories + k.load(pair) * WORD) + k.load(pair + WORD) for pair in pairs]
        place.set(step.axes + step.rank * Axis.nbytes)
        _enter(k, k.load(kernels + step.kernel * WORD), step.axes, place.get() - Axis.nbytes, arrays)
    return RunStatus.OK


def _enter(k: RuntimeFunction, kernel: Value, axis: Value, row: Value, arrays: Sequence[Value]) -> None:
    with k.when(axis.eq(row)):
        k.call(kernel, row, *arrays)
    with k.otherwise():
        k.call(_sweep, kernel, axis, row, *arrays)


def _sweep(
    k: RuntimeFunction, kernel: Value, axis: Value, row: Value, out: Value, x: Value, y: Value, z: Value
) -> None:
    """Call the kernel on each row, from this axis inward."""
    strides = _strides(k, axis)
    with k.loop(0, Axis(axis).count) as i:
        arrays = [first + i * stride for first, stride in zip((out, x, y, z), strides)]
        _enter(k, kernel, axis + Axis.nbytes, row, arrays)


def _strides(k: RuntimeFunction, axis: Value, count: int = ARRAYS) -> list[Value]:
    return [k.load(Axis(axis).strides + i * WORD) for i in range(count)]


@functools.cache
def _kernel(name: str) -> Function:
    def generic_kernel(k: RuntimeFunction, row: Value, out: Value, x: Value, y: Value, z: Value) -> None:
        op, lanes, types, attrs = json.loads(name)
        dtypes = [BY_TEXT[text] for text in types]
        count, strides = Axis(row).count, _strides(k, row, len(dtypes))
        with k.loop(0, count, lanes) as i:
            at = k.min(i, count - lanes) if lanes > 1 else i  # the last vector steps back over the one before
            places = [first + at * stride for first, stride in zip((out, x, y, z), strides)]
            if op in (TAKE, PUT):
                offset = k.load(places.pop())
                places[1 if op == TAKE else 0] += offset
            values = [k.pointer(place).load(dtype, lanes) for place, dtype in zip(places[1:], dtypes[1:])]
            if op == COUNT:
                result = i
            elif op == OFFSET:
                result = values[1] + _clamped(k, values[0], values[2]) * k.load(z + WORD)
            else:
                result = values[0] if op in (COPY, TAKE, PUT) else _elementwise(k, OPS[op], dtypes[0], attrs, values)
            k.pointer(places[0]).store(result.splat(lanes))

    return generic_kernel


def _clamped(k: RuntimeFunction, index: Value, limit: Value) -> Value:
    positive = k.max(index, 0) if index.dtype.is_signed else index
    return k.min(positive.cast(U64), limit.cast(U64)).cast(S64)


def _elementwise(k: RuntimeFunction, op: Op, dtype: DType, attrs: dict[str, object], values: list[Value]) -> Value:
    from hlow.codegen.elementwise import emit_elementwise  # a cache hit does without it

    return emit_elementwise(k, Node(op, (), attrs, Shape(dtype)), values)
