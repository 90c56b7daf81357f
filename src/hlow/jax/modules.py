"""Import the MLIR module that JAX lowers to, and make the stub that jaxlib gets in its place."""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import re
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from jaxlib.mlir.passmanager import PassManager

from hlow.driver import Input, for_devices
from hlow.errors import LazySource, Source, Span, UnsupportedError
from hlow.ir import AnyShape, Module, Shape, TupleShape
from hlow.ir.cached import cached
from hlow.ir.dtypes import BY_MLIR
from hlow.runtime.custom_calls.registry import register_custom_call

Callback = Callable[..., Sequence[Any]]
Notes = dict[str, Any]
PartitionCall = Callable[..., Sequence[Any] | None]

SOURCE_NAME = "<jax>"
_MOST_PRINTED = 1024  # elements of a constant
_ELIDED = "dense_resource<__elided__>"
_CALLBACK_TARGET = re.compile(r"@xla_ffi_(partitioned_)?python_cpu_callback\b")
_ASKS_THE_PARTITIONER = re.compile(r"@(?:CustomSPMDPartitioning|InspectSharding|partitioned_jax_callbacks_\d+)\(")
_BUFFER_CALLBACK_TARGET = "@xla_buffer_python_cpu_callback("
_LAYOUT_CONSTRAINT = re.compile(r"@LayoutConstraint\(.*?result_layouts = \[dense<\[([\d, ]+)\]>")
_PLAIN_NOTES = frozenset({"jax.result_info", "sdy.sharding", "mhlo.sharding"})  # no donation, layout or kind of memory
_DENSE_ELEMENTS = 18  # the builtin dialect's code for that attribute
_numbers = itertools.count()


class Lowered:
    """A program from JAX. Its callbacks can be called for as long as it or its `module` lasts."""

    def __init__(
        self,
        mlir: Any,
        callbacks: Sequence[Callback] = (),
        *,
        with_locations: bool = False,
        partitions: int = 1,
        partition_call: PartitionCall | None = None,
    ) -> None:
        """`partition_call` serves the custom calls by which JAX asks a partitioner to call back into Python."""
        self._partition_call, self._with_locations = partition_call, with_locations
        self.read_at = time.perf_counter()
        self.callbacks = list(callbacks)
        self._registration = _Registration(self.callbacks)
        self.callback_target = self._registration.target
        # JAX caches an executable for as long as its module lasts, so only a copy of that may be held.
        self.mlir, self._partitions = mlir.operation.clone(False), partitions
        self._printing = _Printing(self.mlir, partitions, self.callback_target)
        self.is_partitioned_by_python = False
        self._is_first_reading = True

    def read(self, interface: Module | None = None) -> None:
        """Find its signature. Given the `interface` from a cache, it is parsed only if something needs its `module`."""
        self.interface = interface or self.module
        self._is_first_reading = False
        main = _main_of(self.mlir)
        self.arguments = _elements(TupleShape(self.interface.entry.parameter_shapes))
        self.results = _elements(self.interface.entry.result_shape)
        argument_notes, result_notes = _notes_of(main, "arg_attrs"), _notes_of(main, "res_attrs")
        self.argument_memories = _memories_of(argument_notes, self.arguments)
        self.result_memories = _memories_of(result_notes, self.results)
        self.has_plain_signature = all(each.keys() <= _PLAIN_NOTES for each in (*argument_notes, *result_notes))
        self.donated = (
            frozenset() if self.has_plain_signature else _donated(argument_notes, self.arguments, self.results)
        )

    @cached
    def module(self) -> Module:
        module = self.parse(with_locations=self._with_locations)
        if self.callbacks:
            weakref.finalize(module, id, self._registration)  # only to keep that
        return module

    @property
    def input(self) -> Input:
        return Input(self.interface, lambda: self.module)

    def digest(self) -> str:
        """Of all that `parse` starts from. The length of the callbacks' name moves the places that errors point at."""
        module, digest = self.mlir, hashlib.sha256()
        if not self._with_locations:
            module = module.operation.clone(False)
            stripper = PassManager.parse("builtin.module(strip-debuginfo)", module.context)
            stripper.enable_verifier(False)
            stripper.run(module.operation)
        module.operation.write_bytecode(SimpleNamespace(write=digest.update))  # several times as quick as printing
        return f"{digest.hexdigest()} {self._partitions} {len(self.callback_target)}"

    def source(self) -> Source:
        """The text that `module` is parsed from."""
        printing, with_locations = self._printing, self._with_locations
        return LazySource(SOURCE_NAME, lambda: printing.to_parse(with_locations)[0], printing.made_at)

    def parse(self, *, with_locations: bool) -> Module:
        from hlow.frontends.text import parse_mlir  # a cache hit does without it

        text, resources = self._printing.to_parse(with_locations)
        for layout in _LAYOUT_CONSTRAINT.findall(text):
            _check_layout(f"{{{layout.replace(' ', '')}}}", layout.count(",") + 1)
        source = Source(SOURCE_NAME, text, self._printing.made_at)
        module = parse_mlir(source, resources=resources, partitions=self._partitions)
        if not self._partition_call or self._partitions == 1 or not _ASKS_THE_PARTITIONER.search(text):
            return for_devices(module, self._partitions)
        self.is_partitioned_by_python = True
        return for_devices(module, self._partitions, partial(self._partition_call, is_first=self._is_first_reading))


class _Registration:
    """While this lasts, a program's callbacks are the custom calls `target` and `buffer_` + that."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.target = target = f"jax_callbacks_{next(_numbers)}" if callbacks else ""
        if callbacks:
            from hlow.jax.buffer_callbacks import call_on_buffers

            register_custom_call(target, lambda *operands, index: tuple(callbacks[index](*operands)))
            register_custom_call(f"buffer_{target}", partial(call_on_buffers, callbacks), convention="in-place")
            for name in target, f"buffer_{target}":
                weakref.finalize(self, register_custom_call, name, None)


class _Printing:
    """A module as text, and the large constants that the text refers to by name."""

    def __init__(self, mlir: Any, partitions: int, callback_target: str) -> None:
        self._mlir, self._partitions, self._callback_target = mlir, partitions, callback_target

    @cached
    def _propagated(self) -> Any:
        if self._partitions == 1:
            return self._mlir
        from hlow.jax.propagation import propagated

        return propagated(self._mlir)

    def to_parse(self, with_locations: bool) -> tuple[str, dict[str, bytes]]:
        """With its shardings propagated, and its callbacks under their own name."""
        text, constants = _text_and_constants(self._propagated, with_locations)
        if target := self._callback_target:
            kind = r"\1" if self._partitions > 1 else ""
            text = _CALLBACK_TARGET.sub(f"@{kind}{target}", text).replace(_BUFFER_CALLBACK_TARGET, f"@buffer_{target}(")
        return text, constants

    def made_at(self, span: Span) -> list[str]:
        from hlow.jax.source_lines import source_lines

        return source_lines(partial(_printed, self._propagated, with_locations=True), span)


def stub_module(mlir: Any, mark: str) -> Any:
    """A module with the same signature, whose body is one custom call named `mark`."""
    with mlir.context, ir.Location.unknown():
        stub, main = ir.Module.create(), _main_of(mlir)
        with ir.InsertionPoint(stub.body):
            for op in mlir.body.operations:
                if op.operation.name == "sdy.mesh":
                    op.operation.clone()
            function: Any = func.FuncOp("main", main.type)
        for source, copy in (mlir.operation, stub.operation), (main, function):
            for i in range(len(source.attributes)):
                named = source.attributes[i]
                copy.attributes[named.name] = named.attr
        with ir.InsertionPoint(function.add_entry_block()):
            call = stablehlo.CustomCallOp(main.type.results, [], mark, has_side_effect=ir.BoolAttr.get(True))
            func.ReturnOp(call.results)
    return stub


def _main_of(mlir: Any) -> Any:
    return ir.SymbolTable(mlir.operation)["main"]


def _notes_of(main: Any, name: str) -> list[Notes]:
    """The attributes of each argument or result; or no entries, if none has any."""
    attributes = main.attributes
    if name not in attributes:
        return []
    return [{(named := each[i]).name: named.attr for i in range(len(each))} for each in attributes[name]]


def _donated(described: Sequence[Notes], arguments: Sequence[Shape], results: Sequence[Shape]) -> frozenset[int]:
    """Those that JAX has paired with a result; and, as on XLA, those that it offers and that fit another result."""
    paired = {i: each["tf.aliasing_output"].value for i, each in enumerate(described) if "tf.aliasing_output" in each}
    donated, taken = set(paired), set(paired.values())
    room = Counter(shape.nbytes for i, shape in enumerate(results) if i not in taken)
    for i, (each, shape) in enumerate(zip(described, arguments)):
        if "jax.buffer_donor" in each and room[shape.nbytes]:
            room[shape.nbytes] -= 1
            donated.add(i)
    return frozenset(donated)


def _memories_of(described: Sequence[Notes], shapes: Sequence[Shape]) -> list[str]:
    """The kind of memory that each argument or result is to be in. Any layout that is asked for must be row-major."""
    kinds = ["device"] * len(shapes)
    for i, (notes, shape) in enumerate(zip(described, shapes)):
        if "mhlo.memory_kind" in notes:
            kinds[i] = notes["mhlo.memory_kind"].value
        if "mhlo.layout_mode" in notes:
            _check_layout(notes["mhlo.layout_mode"].value, shape.rank)
    return kinds


def _check_layout(layout: str, rank: int) -> None:
    if layout not in ("auto", "default", "{" + ",".join(map(str, reversed(range(rank)))) + "}"):
        raise UnsupportedError(f"hlow's arrays are row-major, and the layout {layout} (minor to major) is asked for")


def _elements(shape: AnyShape) -> list[Shape]:
    """As `leaves`, but with the tokens."""
    return [shape] if isinstance(shape, Shape) else [leaf for each in shape.elements for leaf in _elements(each)]


def _printed(mlir: Any, with_locations: bool, most_elements: int | None = _MOST_PRINTED) -> str:
    text: str = mlir.operation.get_asm(
        large_elements_limit=most_elements, enable_debug_info=with_locations, use_local_scope=True, assume_verified=True
    )
    return text


def _text_and_constants(mlir: Any, with_locations: bool) -> tuple[str, dict[str, bytes]]:
    """The module's text, and the large constants that it refers to by name."""
    first, *rest = _printed(mlir, with_locations).split(_ELIDED)
    if not rest:
        return first, {}
    constants = _large_constants(mlir)
    if len(constants) != len(rest):  # something else was elided too
        return _printed(mlir, with_locations, None), {}
    text = "".join([first, *(f"dense_resource<constant{i}>{part}" for i, part in enumerate(rest))])
    return text, {f"constant{i}": value for i, value in enumerate(constants)}


def _large_constants(mlir: Any) -> list[bytes]:
    """Those that printing elides, in order."""
    constants = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.constant" and math.prod(op.result.type.shape) > _MOST_PRINTED:
            constants.append(op)
        return ir.WalkResult.ADVANCE

    mlir.operation.walk(visit)
    return [data for op in constants if (data := _bytes_of(op))]


def _bytes_of(constant: Any) -> bytes | None:
    """Its elements, unless they are all the same."""
    if (dtype := BY_MLIR.get(str(constant.result.type.element_type))) is None:
        return None
    if not dtype.is_complex:  # merely to look at such an attribute is an error, with all of it in the message
        with suppress(AttributeError, TypeError, ValueError, BufferError):  # jaxlib cannot show it as a buffer
            value = constant.attributes["value"]
            return None if value.is_splat else memoryview(value).tobytes()
    return _bytes_in_bytecode(constant, math.prod(constant.result.type.shape) * dtype.itemsize)


def _bytes_in_bytecode(constant: Any, nbytes: int) -> bytes | None:
    """In a module with nothing else to mistake for them, they follow a code, their type's number and their count."""
    nowhere, file = ir.Location.unknown(constant.context), io.BytesIO()
    holder = ir.Module.create(nowhere)
    constant.clone(ir.InsertionPoint(holder.body)).operation.location = nowhere
    holder.operation.write_bytecode(file)
    code = file.getvalue()
    head = re.search(re.escape(_varint(_DENSE_ELEMENTS)) + b"." + re.escape(_varint(nbytes)), code, re.DOTALL)
    return code[head.end() : head.end() + nbytes] if head and head.end() + nbytes <= len(code) else None


def _varint(n: int) -> bytes:
    """Seven bits to a byte, after as many zero bits as there are further bytes, and a one."""
    length = max(1, -(-n.bit_length() // 7))
    return ((n << 1 | 1) << length - 1).to_bytes(length, "little")
