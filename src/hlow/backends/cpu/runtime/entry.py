"""The CPython builtins through which Python calls any program, driven by a table of its arrays."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.allocator import LARGEST, allocate, release
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.backends.cpu.runtime.invocation import invoke
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.backends.cpu.runtime.numpy_abi import (
    ALIGNED,
    CONTIGUOUS,
    NEW_FROM_DESCR,
    SET_BASE_OBJECT,
    WRITEABLE,
    NumpyArray,
    api_table,
)
from hlow.errors import DeviceError
from hlow.ir import Shape
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, addresses_of, c_string
from hlow.llvm.structs import Field, Struct, Words
from hlow.llvm.values import Value

Runner = Callable[..., tuple[Any, ...]]

_FASTCALL_WITH_KEYWORDS = 0x82
_NO_DONOR = -1


class MethodDef(Struct):
    """CPython's PyMethodDef."""

    name = Field()
    function = Field()
    flags = Field(S32)
    doc = Field()


class ArrayInfo(Struct):
    """What an argument must be, or a result will be."""

    dtype = Field()
    rank = Field()
    dims = Field()
    size = Field()  # in bytes
    donor = Field()  # the argument whose memory a result takes over


class CallTable(Struct):
    settings = Field()
    input_count = Field()
    output_count = Field()
    infos = Field()  # the inputs', then the outputs'


class NumpyFunctions(Struct):
    new_from_descr = Field()
    set_base_object = Field()


_NUMPY = NumpyFunctions.singleton()


class EntryPoint:
    """A loaded program, as Python calls it: NumPy arrays in, and a tuple of new ones out."""

    def __init__(
        self, program: LoadedProgram, inputs: Sequence[Shape], outputs: Sequence[Shape], donations: Mapping[int, int]
    ) -> None:
        shapes = [*inputs, *outputs]
        donors = [_NO_DONOR] * len(inputs) + [donations.get(i, _NO_DONOR) for i in range(len(outputs))]
        dims = [Words(shape.dims) for shape in shapes]
        infos = Words(
            word
            for shape, sizes, donor in zip(shapes, dims, donors)
            for word in (id(shape.dtype.numpy), shape.rank, sizes.address, min(shape.nbytes, LARGEST + 1), donor)
        )
        table = CallTable.new(settings=program.settings.address, infos=infos.address)
        table.fill(input_count=len(inputs), output_count=len(outputs))
        self.program = program
        self._address, self._memory = table.address, (program, table, infos, dims)

    def trusting(self) -> Runner:
        """A builtin for arguments that are known to be right: in order, contiguous, aligned, and of just the types."""
        return self._builtin(_launch, None)

    def checking(self, otherwise: Runner) -> Runner:
        """A builtin that hands the call to `otherwise` unless its arguments are so."""
        return self._builtin(_check_and_launch, otherwise)

    def _builtin(self, function: Function, otherwise: Runner | None) -> Runner:
        runner: Runner = _new_builtin(_methods()[function].address, (self._address, otherwise, self._memory), None)
        return runner


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@functools.cache
def _methods() -> dict[Function, MethodDef]:
    _NUMPY.fill(new_from_descr=api_table()[NEW_FROM_DESCR], set_base_object=api_table()[SET_BASE_OBJECT])
    functions = _launch, _check_and_launch
    return {
        function: MethodDef.forever(name=c_string("run"), function=address, flags=_FASTCALL_WITH_KEYWORDS)
        for function, address in zip(functions, addresses_of(*functions))
    }


def _check_and_launch(k: RuntimeFunction, own: Value, arguments: Value, count: Value, keywords: Value) -> Value:
    table = _table_of(k, own)
    with k.repeat() as give_up_if:
        give_up_if(keywords.ne(0) | count.ne(table.input_count))
        with k.loop(0, count) as i:
            array, info = NumpyArray(k.load(arguments + i * WORD)), ArrayInfo.nth(table.infos, i)
            give_up_if(array.type.ne(k.python_object(np.ndarray)))
            is_plain = (array.flags & (CONTIGUOUS | ALIGNED)).eq(CONTIGUOUS | ALIGNED)
            give_up_if(~is_plain | array.dtype.ne(info.dtype) | array.rank.ne(info.rank))
            with k.loop(0, info.rank * WORD, WORD) as offset:
                give_up_if(k.load(array.dims + offset).ne(k.load(info.dims + offset)))
        k.return_(k.call(_launch, own, arguments, count, 0))
    return k.call("PyObject_Vectorcall", k.call("PyTuple_GetItem", own, 1), arguments, count, keywords)


def _launch(k: RuntimeFunction, own: Value, arguments: Value, count: Value, keywords: Value) -> Value:
    table = _table_of(k, own)
    inputs = k.stack(count + table.output_count)
    outputs = inputs + count * WORD
    with k.loop(0, count * WORD, WORD) as offset:
        k.store(inputs + offset, NumpyArray(k.load(arguments + offset)).data)
    results = k.call("PyTuple_New", table.output_count)
    k.return_if(results.eq(0), 0)
    with k.repeat() as fail_if:
        with k.loop(0, table.output_count) as i:
            array = k.call(_new_result, ArrayInfo.nth(table.infos, count + i).address, arguments)
            fail_if(array.eq(0))
            k.call("PyTuple_SetItem", results, i, array)
            k.store(outputs + i * WORD, NumpyArray(array).data)
        status = _run(k, table, inputs, outputs)
        k.return_if(status.eq(RunStatus.OK), results)
        with k.when(status.eq(RunStatus.OUT_OF_MEMORY)):
            _raise(k, "out of memory for the program's intermediate values")
        fail_if(status.ne(RunStatus.OK))
    k.call("Py_DecRef", results)
    return k.word(0)


def _run(k: RuntimeFunction, table: CallTable, inputs: Value, outputs: Value) -> Value:
    thread, drops_gil = k.variable(k.word(0)), ProgramSettings(table.settings).is_brief.eq(0)
    with k.when(drops_gil):
        thread.set(k.call("PyEval_SaveThread"))
    status = k.call(invoke, table.settings, inputs, outputs)
    with k.when(drops_gil):
        k.call("PyEval_RestoreThread", thread.get())
    return status


def _new_result(k: RuntimeFunction, address: Value, arguments: Value) -> Value:
    """An array in a donor's memory, in a block from the allocator, or, if it is small, in NumPy's own."""
    info = ArrayInfo(address)
    with k.when(info.donor.ne(_NO_DONOR)):
        donor = k.load(arguments + info.donor * WORD)
        k.call("Py_IncRef", donor)
        k.return_(k.call(_array_over, address, NumpyArray(donor).data, donor))
    with k.when(info.size < tuning.LEAST_RECYCLED_BYTES):
        k.return_(_new_array(k, info, 0, 0))
    block = k.call(allocate, info.size)
    with k.when(block.eq(0)):
        _raise(k, "out of memory for the program's results")
        k.return_(0)
    owner = k.call("PyCapsule_New", block, 0, k.address_of(_drop_block))
    k.return_if(owner.eq(0), 0)
    return k.call(_array_over, address, block, owner)


def _array_over(k: RuntimeFunction, address: Value, data: Value, owner: Value) -> Value:
    """An array in the memory of `owner`, whose reference it takes."""
    array = _new_array(k, ArrayInfo(address), data, CONTIGUOUS | ALIGNED | WRITEABLE)
    with k.when(array.eq(0)):
        k.call("Py_DecRef", owner)
    with k.otherwise():
        k.call(_NUMPY.seen_by(k).set_base_object, array, owner)
    return array


def _new_array(k: RuntimeFunction, info: ArrayInfo, data: Word, flags: int) -> Value:
    k.call("Py_IncRef", info.dtype)  # NumPy takes a reference
    new_from_descr = _NUMPY.seen_by(k).new_from_descr
    return k.call(new_from_descr, k.python_object(np.ndarray), info.dtype, info.rank, info.dims, 0, data, flags, 0)


def _drop_block(k: RuntimeFunction, capsule: Value) -> None:
    k.call(release, k.call("PyCapsule_GetPointer", capsule, 0))


def _table_of(k: RuntimeFunction, own: Value) -> CallTable:
    return CallTable(k.call("PyLong_AsVoidPtr", k.call("PyTuple_GetItem", own, 0)))


def _raise(k: RuntimeFunction, message: str) -> None:
    k.call("PyErr_SetString", k.python_object(DeviceError), k.string(message))
