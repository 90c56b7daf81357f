"""A stand-in for cuda-bindings' driver, for a machine with no GPU.

Device memory is host memory, and queued work runs only when something waits for it, so a missing wait shows. A kernel
is run by the simulator's kernel of the same name. Each call first goes to the real binding, which checks and converts
its arguments and only then finds that there is no driver.
"""

import ctypes
import functools
import itertools
import re

import numpy as np
from cuda.bindings import driver as real
from support.mock_graphs import Failure, Graphs

Result = real.CUresult
_NEEDS_NO_CONTEXT = re.compile("cuInit|cuDriver|cuDevice|cuCtxPush|cuGetProc")
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MEMORY_POOLS_SUPPORTED": 1,
    "MULTIPROCESSOR_COUNT": 108,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
}


def view(address, dtype, *dims):
    nbytes = int(np.prod(dims)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(dims)


def accepted_by(function, arguments):
    try:
        function(*arguments)
    except RuntimeError:  # no driver; a bad argument is a TypeError, an AttributeError or an OverflowError
        return
    raise AssertionError("the mock is only for a machine with no NVIDIA driver")


class Driver(Graphs):
    """`cuda.bindings.driver`. `failures` names calls that return an error; `kernels` is what launches run."""

    def __init__(self):
        super().__init__()
        self.clock = 0  # milliseconds, which only the libraries' work takes
        self.calls, self.failures, self.kernels, self.attributes = [], {}, {}, dict(_ATTRIBUTES)
        self.devices, self.version, self.capacity = 1, 13000, 1 << 26
        self.memory, self.pinned, self.modules, self.events, self.queue = {}, set(), {}, {}, []
        self.contexts, self.handles, self.functions = 0, itertools.count(100), {}
        self.synchronize = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(lambda x: self._StreamSynchronize(x) or 0)

    def __getattr__(self, name):
        found = getattr(real, name)
        return functools.partial(self._call, name) if re.match("cu[A-Z]", name) else found

    def _call(self, name, *arguments):
        accepted_by(getattr(real, name), arguments)
        assert self.contexts or _NEEDS_NO_CONTEXT.match(name), f"{name} needs a current context"
        self.calls.append((name, *arguments))
        returned = len(re.findall(r"^\w+ : ", getattr(real, name).__doc__.partition("Returns\n---")[2], re.MULTILINE))
        try:
            if name in self.failures:
                raise Failure(self.failures[name])
            value = getattr(Driver, "_" + name[2:], lambda *_: None)(self, *arguments)
        except Failure as failure:
            return getattr(Result, f"CUDA_ERROR_{failure}"), *[None] * returned
        return Result.CUDA_SUCCESS, *(value if returned > 1 else [value] * returned)

    def count(self, name):
        return sum(call[0] == name for call in self.calls)

    def enqueue(self, stream, kind, work):
        if int(stream) in self.captures:
            assert kind in ("kernel", "copy", "set"), f"a graph may not hold a {kind}"
            self.captures[int(stream)].append((kind, work))
        else:
            self.queue.append(work)

    def check(self, address, nbytes):
        assert any(start <= address <= start + len(x) - nbytes for start, x in self.memory.items()), "not allocated"
        return address

    def _DeviceGetCount(self):
        return self.devices

    def _DriverGetVersion(self):
        return self.version

    def _GetProcAddress(self, name, version, flags):
        return ctypes.cast({b"cuStreamSynchronize": self.synchronize}[name], ctypes.c_void_p).value, 0

    def _DeviceGet(self, number):
        return real.CUdevice(number)

    def _DeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _DevicePrimaryCtxRetain(self, device):
        return real.CUcontext(next(self.handles))

    def _CtxPushCurrent(self, context):
        self.contexts += 1

    def _CtxPopCurrent(self):
        self.contexts -= 1

    def _StreamCreate(self, flags):
        return real.CUstream(next(self.handles))

    def _StreamSynchronize(self, stream):
        assert int(stream) not in self.captures
        while self.queue:
            self.queue.pop(0)()

    def _EventCreate(self, flags):
        return real.CUevent(next(self.handles))

    def _EventRecord(self, event, stream):
        self.events[int(event)] = None
        self.queue.append(lambda: int(event) in self.events and self.events.update({int(event): self.clock}))

    def _EventQuery(self, event):
        if self.events[int(event)] is None:
            raise Failure("NOT_READY")

    def _EventElapsedTime(self, start, end):
        return self.events[int(end)] - self.events[int(start)]

    def _EventDestroy(self, event):
        del self.events[int(event)]

    def _MemPoolCreate(self, properties):
        return real.CUmemoryPool(next(self.handles))

    def _MemGetInfo(self):
        return self.capacity - sum(map(len, list(self.memory.values()))), self.capacity

    def _MemAllocFromPoolAsync(self, nbytes, pool, stream):
        if nbytes > self._MemGetInfo()[0]:
            raise Failure("OUT_OF_MEMORY")
        block = np.full(nbytes + 256, 0xEE, np.uint8)
        block = block[-block.ctypes.data % 256 :][:nbytes]
        self.memory[block.ctypes.data] = block
        return real.CUdeviceptr(block.ctypes.data)

    def _MemFreeAsync(self, address, stream):
        self.enqueue(stream, "free", lambda: self.memory.pop(address).fill(0xDD))

    def _PointerGetAttributes(self, count, attributes, address):
        is_ours = any(start <= address < start + len(x) for start, x in list(self.memory.items()))
        known = {"MEMORY_TYPE": 2 if is_ours else int(address in self.pinned), "DEVICE_ORDINAL": 0, "IS_MANAGED": 0}
        return [known[x.name.removeprefix("CU_POINTER_ATTRIBUTE_")] for x in attributes]

    def _MemcpyHtoDAsync(self, destination, source, nbytes, stream):
        staged = source if source in self.pinned else ctypes.string_at(source, nbytes)
        self.enqueue(stream, "transfer", lambda: ctypes.memmove(self.check(destination, nbytes), staged, nbytes))

    def _MemcpyDtoHAsync(self, destination, source, nbytes, stream):
        self.enqueue(stream, "transfer", lambda: ctypes.memmove(destination, self.check(source, nbytes), nbytes))

    def _MemcpyDtoDAsync(self, destination, source, nbytes, stream):
        self.enqueue(
            stream, "copy", lambda: ctypes.memmove(self.check(destination, nbytes), self.check(source, nbytes), nbytes)
        )

    def _MemsetD8Async(self, destination, byte, count, stream):
        self.enqueue(stream, "set", lambda: ctypes.memset(self.check(destination, count), byte, count))

    def _MemsetD32Async(self, destination, word, count, stream):
        self.enqueue(stream, "set", lambda: view(self.check(destination, 4 * count), np.uint32, count).fill(word))

    def _ModuleLoadDataEx(self, image, count, options, values):
        assert image.endswith(b"\0") and count == len(options) == len(values)
        given = {option.name.removeprefix("CU_JIT_"): value for option, value in zip(options, values)}
        if "SPLIT_COMPILE" in given and self.version < 13000:
            raise Failure("INVALID_VALUE")
        if b".entry" not in image:
            given.get("ERROR_LOG_BUFFER", bytearray())[:22] = b"line 1; fatal: not PTX"
            raise Failure("INVALID_PTX")
        self.modules[handle := next(self.handles)] = image.decode()
        return real.CUmodule(handle)

    def _ModuleUnload(self, module):
        assert not self.queue, "a kernel of the module may still be running"
        del self.modules[int(module)]

    def _ModuleGetFunction(self, module, name):
        entry = re.search(rf"\.entry {re.escape(name.decode())}\((.*?)\)(.*?){{", self.modules[int(module)], re.DOTALL)
        if not entry:
            raise Failure("NOT_FOUND")
        self.kernels[handle := next(self.handles)] = self.kernels.get(name.decode()), *entry.groups()
        self.functions[handle] = name.decode()
        return real.CUfunction(handle)

    def _LaunchKernel(self, function, *rest):
        (kernel, parameters, bounds), block, (values, kinds) = self.kernels[int(function)], rest[3:6], rest[8]
        assert [8 * ctypes.sizeof(kind) for kind in kinds] == list(
            map(int, re.findall(r"\.param \.u(\d+)", parameters))
        )
        assert re.findall(r"\.reqntid (\d+)", bounds) in ([], [str(block[0])])
        addresses = values[: kinds.count(ctypes.c_void_p)]
        self.enqueue(rest[7], "kernel", lambda: kernel(addresses, values[len(addresses) :]))
