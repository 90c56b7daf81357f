"""Aligning the inputs and outputs that a C custom call sees, as XLA's are. A caller's own need not be.

One that is not aligned is copied once for the whole run, however often it is used.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.allocator import allocate, release
from hlow.backends.cpu.runtime.context import ProgramSettings, settings_of
from hlow.buffers.alignment import ALIGNMENT
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, address_of
from hlow.llvm.structs import Bytes, Field, Struct, Words
from hlow.llvm.values import Value


class Realignment(Struct):
    run = Field()  # the program's own
    count = Field()
    arrays = Bytes(0)


class ExposedArray(Struct):
    is_output = Field()
    number = Field()
    size = Field()  # in bytes


def realign(settings: ProgramSettings, exposed: Sequence[tuple[str, int, int]]) -> Words:
    """Have a program run on aligned copies of these arrays, for as long as the result is kept."""
    arrays = [(space == "OUTPUT", number, size) for space, number, size in exposed if space != "CONSTANT" and size]
    table = Words([settings.run, len(arrays), *(word for array in arrays for word in array)])
    if arrays:
        settings.fill(run=address_of(run_aligned), realignment=table.address)
    return table


def run_aligned(k: RuntimeFunction, context: Value, inputs: Value, outputs: Value, scratch: Value) -> Value:
    table = Realignment(settings_of(k, context).realignment)
    originals, status = k.stack(table.count), k.variable(k.word(RunStatus.OK))

    def nth(i: Value) -> tuple[ExposedArray, Value]:
        array = ExposedArray.nth(table.arrays, i)
        return array, k.select(array.is_output.ne(0), outputs, inputs) + array.number * WORD

    with k.loop(0, table.count) as i:
        array, place = nth(i)
        original = k.load(place)
        k.store(originals + i * WORD, original)
        with k.when((original & (ALIGNMENT - 1)).ne(0)):
            copy = k.call(allocate, array.size)
            with k.when(copy.eq(0)):
                status.set(RunStatus.OUT_OF_MEMORY)
            with k.otherwise():
                k.store(place, k.call("memcpy", copy, original, array.size))  # an output may hold a donated input
    with k.when(status.get().eq(RunStatus.OK)):
        status.set(k.call(table.run, context, inputs, outputs, scratch, returns=S32))
    with k.loop(0, table.count) as i:
        array, place = nth(i)
        original, copy = k.load(originals + i * WORD), k.load(place)
        with k.when(copy.ne(original)):
            with k.when(array.is_output.ne(0)):
                k.call("memcpy", original, copy, array.size)
            k.call(release, copy)
            k.store(place, original)
    return status.get()
