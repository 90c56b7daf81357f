"""Custom calls, infeed and outfeed. One runs on the host, on copies; or queues its own work; or is a PTX kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hlow.backends.gpu.runtime.commands import Work
from hlow.backends.gpu.runtime.driver import Driver, HostArray, PtxKernel
from hlow.errors import ShapeError
from hlow.frontends.hlo.values import as_dictionary
from hlow.ir import Computation, Node
from hlow.ir.host_calls import HostServices, declared_operands

PTX_TARGET = "__gpu$xla.gpu.ptx"


def for_request(request: Computation, driver: Driver, host: HostServices) -> Work:
    """The work of a host call, on the addresses of its operands and then its results."""
    node = request.root
    if node.attrs.get("custom_call_target") == PTX_TARGET:
        kernel, order = _read_ptx_config(node)
        launch = driver.load_ptx(kernel)
        return lambda addresses: launch([addresses[i] for i in order], ())
    if queue := host.bind_on_stream(request):
        return lambda addresses: queue(driver.stream, addresses)
    site = host.bind(request)
    return lambda addresses: _through_host(driver, site.new_buffers(), len(site.operands), site.call_on_new, addresses)


def library_call_on_host(driver: Driver, call: Node, run: Callable[..., Iterable[Any]]) -> Work:
    """The work of a library call, done on copies by `run(*operands)`, which gives the results."""
    shapes, count = [*(x.shape for x in call.operands), *call.type.leaves()], len(call.operands)

    def compute(arrays: Sequence[HostArray]) -> None:
        for output, result in zip(arrays[count:], run(*arrays[:count]), strict=True):
            output[...] = result

    return lambda at: _through_host(driver, [np.zeros(x.dims, x.dtype.numpy) for x in shapes], count, compute, at)


def _through_host(driver: Driver, arrays: Sequence[HostArray], operands: int, call: Any, at: Sequence[int]) -> None:
    """Download the first few arrays, run `call(arrays)`, and upload the rest."""
    for array, address in zip(arrays[:operands], at):
        driver.download(array, address)
    call(arrays)
    for array, address in zip(arrays[operands:], at[operands:]):
        driver.upload(address, array)


def _read_ptx_config(node: Node) -> tuple[PtxKernel, list[int]]:
    """The kernel, and which of the operands and results each of its parameters is."""
    config = node.attrs["backend_config"]
    config = as_dictionary(config.strip()) if isinstance(config, str) else config
    fields = config.as_dict() if config else {}

    def field(name: str, default: Any, least: int = 0) -> Any:
        value = fields.get(name, default)
        is_out_of_range = isinstance(value, int) and not least <= value < 1 << 31
        if type(value) is not type(default) or value == "" or is_out_of_range:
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
