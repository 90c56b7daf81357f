"""Custom calls and feeds. One runs on the host, on copies; or queues work of its own; or is a kernel in PTX."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlow.errors import ExecutionError, ShapeError
from hlow.frontends.hlo.values import as_dictionary
from hlow.gpu.driver import Driver, PtxKernel, Work
from hlow.gpu.replacing import each_replaced
from hlow.host import Host
from hlow.host.c_calls import aliased_leaves, declared_operands, opaque_of
from hlow.host.registry import find_target
from hlow.host.status import Status
from hlow.ir import AnyShape, Computation, DType, Node, Op, Shape, TupleShape, build
from hlow.ir.shapes import inverse_permutation

PTX_TARGET = "__gpu$xla.gpu.ptx"

_StreamCall = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p
)


def for_request(request: Computation, driver: Driver, host: Host) -> Work:
    """The work of a host call, on the addresses of its operands and then its results."""
    node = request.root
    if _is_ptx(node):
        kernel, order = _read_ptx_config(node)
        launch = driver.load_ptx(kernel)
        return _with_aliases(node, driver, lambda addresses: launch([addresses[i] for i in order], ()))
    host.check(request, driver.name)
    if _is_on_device(node, driver.name):
        return _with_aliases(node, driver, partial(_call_on_stream, node, driver))
    inputs = [leaf for x in node.operands for leaf in x.type.leaves()]
    return partial(through_host, driver, inputs, list(node.type.leaves()), partial(host.call, request))


def through_host(
    driver: Driver, inputs: Sequence[Shape], outputs: Sequence[Shape], call: Any, at: Sequence[int]
) -> None:
    """Run `call(input arrays, output arrays)` on copies."""
    given, made = ([np.zeros(shape.dims, shape.dtype.numpy) for shape in shapes] for shapes in (inputs, outputs))
    for array, address in zip(given, at):
        driver.download(array, address)
    call(given, made)
    for array, address in zip(made, at[len(given) :]):
        driver.upload(address, array)


def in_declared_layouts(entry: Computation, device: str) -> Computation:
    """Transpose around the calls that see device memory, so that they find each array in the layout that they name."""

    def is_wanted(call: Node) -> bool:
        return call.op is Op.HOST_CALL and _is_on_device(call.attrs["request"].root, device)

    return each_replaced(entry, is_wanted, _laid_out)


def _laid_out(call: Node) -> Node:
    node = call.attrs["request"].root
    given, made = ([_major_to_minor(x) for x in each.leaves()] for each in (declared_operands(node), node.type))
    shapes = [x.with_dims(x.dims[d] for d in order) for x, order in zip(call.type.leaves(), made)]
    operands = tuple(map(build.transpose, call.operands, given))
    new = Node(Op.HOST_CALL, operands, call.attrs, TupleShape(tuple(shapes)), call.origin)
    return build.tuple_of(map(build.transpose, build.elements(new), map(inverse_permutation, made))) if shapes else new


def _major_to_minor(shape: Shape) -> Sequence[int]:
    return range(shape.rank) if shape.layout is None else shape.layout[::-1]


def _is_ptx(node: Node) -> bool:
    return node.op is Op.CUSTOM_CALL and node.attrs["custom_call_target"] == PTX_TARGET


def _is_on_device(node: Node, device: str) -> bool:
    return _is_ptx(node) or (node.op is Op.CUSTOM_CALL and find_target(node, device).convention == "stream")


def _with_aliases(node: Node, driver: Driver, work: Work) -> Work:
    """A result that aliases an operand starts as a copy of it, and the call sees that one address for both."""
    operands, pairs = list(declared_operands(node).leaves()), aliased_leaves(node)

    def run(addresses: Sequence[int]) -> None:
        addresses = list(addresses)
        for result, operand in pairs:
            driver.copy(addresses[len(operands) + result], addresses[operand], operands[operand].nbytes)
            addresses[operand] = addresses[len(operands) + result]
        work(addresses)

    return run


def _call_on_stream(node: Node, driver: Driver, addresses: Sequence[int]) -> None:
    """XLA's convention on a GPU. A function that takes no status is passed one all the same, which C allows."""
    shapes = TupleShape((*[x.type for x in node.operands], node.type))
    buffers, opaque, status = np.fromiter(_with_tokens(shapes, iter(addresses)), np.uint64), opaque_of(node), Status()
    function = _StreamCall(find_target(node, driver.name).address or 0)
    function(driver.stream, buffers.ctypes.data, opaque, len(opaque), ctypes.addressof(status))
    if (failure := status.take_failure()) is not None:
        raise ExecutionError(f'the custom call "{node.attrs["custom_call_target"]}" failed: {failure}', node.span)


def _with_tokens(shape: AnyShape, addresses: Iterator[int]) -> Iterator[int]:
    """A token takes a place among the buffers, and is null."""
    if isinstance(shape, TupleShape):
        for element in shape.elements:
            yield from _with_tokens(element, addresses)
    else:
        yield 0 if shape.dtype is DType.TOKEN else next(addresses)


def _read_ptx_config(node: Node) -> tuple[PtxKernel, list[int]]:
    """The kernel, and which of the operands and results each of its parameters is."""
    config = node.attrs["backend_config"]
    config = as_dictionary(config.strip()) if isinstance(config, str) else config
    fields = config.as_dict() if config else {}

    def field(name: str, default: Any, least: int = 0) -> Any:
        value = fields.get(name, default)
        if type(value) is not type(default) or value == "" or (isinstance(value, int) and not least <= value < 1 << 31):
            wanted = {str: "text", int: f"a whole number, {least} or more", tuple: "a list"}[type(default)]
            raise ShapeError(f"{PTX_TARGET} needs a backend_config dictionary whose {name} is {wanted}", node.span)
        return value

    if field("kernel_type", "ptx") != "ptx":
        raise ShapeError(f'the kernel_type of {PTX_TARGET} must be "ptx"', node.span)
    grid, block = ([field(f"{name}_{axis}", 1, least=1) for axis in "xyz"] for name in ("grid", "block"))
    kernel = PtxKernel(
        field("kernel_data", ""), field("name", ""), grid, block, field("shared_mem_bytes", 0), node.span
    )
    inputs, outputs = (len(list(each.leaves())) for each in (declared_operands(node), node.type))
    every = range(inputs + outputs)
    places = field("output_indices", ()) or every[inputs:]
    if len(places) != outputs or len(others := [i for i in every if i not in places]) != inputs:
        raise ShapeError(f"output_indices must give {outputs} distinct places among {len(every)} parameters", node.span)
    return kernel, [[*others, *places].index(i) for i in every]
