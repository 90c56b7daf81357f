"""Stand-ins for cuBLASLt and cuDNN. Each computes from the descriptors that it is given, as NVIDIA defines them.

Each offers three algorithms, of which the second is the quickest. `refuses` says what it has no algorithm for.
"""

import enum
import functools
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
from nvmath.bindings import cublasLt
from support.mock_cuda import view
from support.mock_libraries import WORKSPACE, Library, LibraryError, use_workspace

_TYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "c8", 5: "c16", 10: "i4", 14: ml_dtypes.bfloat16}
_MILLISECONDS = [5, 2, 7]


def _strided(driver, address, dtype, dims, strides):
    itemsize, span = np.dtype(dtype).itemsize, 1 + sum((n - 1) * stride for n, stride in zip(dims, strides))
    assert address % 16 == 0
    flat = view(driver.check(address, span * itemsize), dtype, span)
    return np.ndarray(dims, dtype, flat.view(np.uint8), strides=[n * itemsize for n in strides])


class _Algorithms:
    keeps_nan = True

    def refuses(self, problem):
        return False

    def relu(self, x):
        return (np.maximum if self.keeps_nan else np.fmax)(x, 0)

    def spend(self, algorithm, workspace):
        use_workspace(self.driver, workspace, WORKSPACE)
        self.driver.clock += _MILLISECONDS[algorithm]
        self.last_algorithm = algorithm


class CublasLt(_Algorithms, Library):
    def __init__(self, driver):
        super().__init__(cublasLt, driver)
        self.operations = []

    def answer(self, name, given, owner):
        if name.endswith("set_attribute"):
            kind = name.removesuffix("_set_attribute")
            dtype = np.dtype(getattr(cublasLt, f"get_{kind}_attribute_dtype")(given.attr))
            assert given.size_in_bytes == dtype.itemsize
            setattr(owner, given.attr.name.lower(), int(view(given.buf, dtype)))
            return
        names = ["adesc", "bdesc", "cdesc", "ddesc"]
        operation = SimpleNamespace(**vars(self.objects[getattr(given, "operation_desc", 0) or given.compute_desc]))
        operation.layouts = [self.objects[getattr(given, x)] for x in names]
        if name == "matmul":
            scalars = [view(x, _TYPES[operation.scale_type]).copy() for x in (given.alpha, given.beta)]
            algorithm = int(view(given.algo, np.uint64))
            assert given.workspace_size_in_bytes >= WORKSPACE and operation.layouts[0].batch_count < 1 << 16
            self.operations.append(operation)
            self.driver.enqueue(given.stream, "kernel", lambda: self._multiply(operation, given, algorithm, *scalars))
        else:
            self._suggest(operation, self.objects[given.preference], given)

    def _suggest(self, operation, wishes, given):
        assert wishes.reduction_scheme_mask == cublasLt.ReductionScheme.COMPUTE_TYPE
        assert all(getattr(wishes, f"min_alignment_{x}_bytes") == 16 for x in "abcd")
        a, b = operation.layouts[:2]
        is_odd = (operation.transa, operation.transb) != (1, 0) or a.ld % 4 or b.ld % 4
        if self.refuses(operation) or (_TYPES[a.type] == "i1" and is_odd):
            raise LibraryError("NOT_SUPPORTED (15)")
        found = view(given.heuristic_results_array, cublasLt.matmul_heuristic_result_dtype, 3)
        found["algo"]["data_"][:, 0], found["workspace_size"], found["state"] = range(3), WORKSPACE, 0
        view(given.return_algo_count, np.int32)[...] = 3

    def _multiply(self, operation, given, algorithm, alpha, beta):
        def matrices(address, x):
            assert x.ld >= x.rows
            dims, strides = (x.batch_count, x.rows, x.cols), (x.strided_batch_offset, 1, x.ld)
            return _strided(self.driver, address, _TYPES[x.type], dims, strides)

        self.spend(algorithm, given.workspace)
        a, b, c, d = map(matrices, (given.a, given.b, given.c, given.d), operation.layouts)
        a, b = ((x.mT if op else x).astype(alpha.dtype) for x, op in ((a, operation.transa), (b, operation.transb)))
        total, epilogue = alpha * (a @ b) + (beta * c if beta else 0), cublasLt.Epilogue(operation.epilogue).name
        if "BIAS" in epilogue:
            total += _strided(self.driver, operation.bias_pointer, d.dtype, (d.shape[1], 1), (1, 0))
        if "GELU" in epilogue:
            total = np.asarray(jax.nn.gelu(total))
        d[...] = self.relu(total) if "RELU" in epilogue else total


class Cudnn(_Algorithms):
    data_type = SimpleNamespace(HALF="f2", BFLOAT16=ml_dtypes.bfloat16, FLOAT="f4", DOUBLE="f8")
    heur_mode = enum.Enum("heur_mode", "A B FALLBACK")
    numerical_note = enum.Enum(
        "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD"
    )

    behavior_note = enum.Enum("behavior_note", "RUNTIME_COMPILATION")

    class cudnnGraphNotSupportedError(Exception):
        pass

    def __init__(self, driver):
        self.driver, self.version, self.calls, self.graphs = driver, 91000, [], []

    def backend_version(self):
        return self.version

    def create_handle(self):
        return SimpleNamespace()

    def set_stream(self, handle, stream):
        handle.stream = stream

    def pygraph(self, *, intermediate_data_type, compute_data_type, handle):
        return _Graph(self)


class _Tensor:
    def __init__(self, compute=None):
        self.compute = compute

    def _set(self, name, value):
        setattr(self, name, value)
        return self

    set_dim, set_stride = functools.partialmethod(_set, "dim"), functools.partialmethod(_set, "stride")
    set_output, set_data_type = functools.partialmethod(_set, "is_output"), functools.partialmethod(_set, "dtype")


class _Graph:
    """Plan 0 is not deterministic. JAX differentiates the forward convolution to give the two gradients."""

    def __init__(self, cudnn):
        self.cudnn, self.ops, self.barred, self.built, self.types = cudnn, [], [], set(), []

    def tensor(self, *, dim, stride, data_type, name):
        self.types.append(np.dtype(data_type).name)
        assert len(dim) in (4, 5) and stride[1] == 1
        made = _Tensor(lambda arrays: arrays[made].astype(np.float32))
        return made.set_dim(dim).set_stride(stride).set_data_type(data_type)

    def _convolve(self, op, missing, *given, pre_padding, post_padding, stride, dilation):
        def compute(arrays):
            values = [x.compute(arrays) for x in given]
            values.insert(missing, np.zeros(made.dim, np.float32))
            x, w, y = values if op != "dgrad" else (values[0], values[2], values[1])
            window = stride, list(zip(pre_padding, post_padding)), None, dilation, None, x.shape[1] // w.shape[1]
            forward, back = jax.vjp(lambda x, w: jax.lax.conv_general_dilated(x, w, *window), x, w)
            assert forward.shape == y.shape and min(pre_padding + post_padding) >= 0
            return np.asarray([*back(y), forward][missing])

        self.ops.append(op)
        return (made := _Tensor(compute))

    conv_dgrad = functools.partialmethod(_convolve, "dgrad", 0)
    conv_wgrad = functools.partialmethod(_convolve, "wgrad", 1)
    conv_fprop = functools.partialmethod(_convolve, "fprop", 2)

    def add(self, x, y):
        self.ops.append("add")
        return _Tensor(lambda arrays: x.compute(arrays) + y.compute(arrays))

    def relu(self, x):
        self.ops.append("relu")
        return _Tensor(lambda arrays: self.cudnn.relu(x.compute(arrays)))

    def validate(self):
        pass

    build_operation_graph = validate

    def create_execution_plans(self, modes):
        if self.cudnn.refuses(self):
            raise self.cudnn.cudnnGraphNotSupportedError

    def deselect_numeric_notes(self, notes):
        self.barred += [note.name for note in notes]

    deselect_behavior_notes = deselect_numeric_notes

    def deselect_workspace_greater_than(self, nbytes):
        assert nbytes >= WORKSPACE

    def get_execution_plan_count(self):
        return 4

    def build_plan_at_index(self, index):
        if index == 0 and "NONDETERMINISTIC" in self.barred:
            raise ValueError("plan 0 is excluded by a note filter")
        self.built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return WORKSPACE

    def execute_plan_at_index(self, addresses, workspace, index, handle):
        def run():
            self.cudnn.spend(index - 1, workspace)
            arrays = {x: _strided(self.cudnn.driver, at, x.dtype, x.dim, x.stride) for x, at in addresses.items()}
            (output,) = [x for x in arrays if getattr(x, "is_output", False)]
            arrays[output][...] = output.compute(arrays)

        assert index in self.built - {0}
        self.cudnn.graphs.append(self)
        self.cudnn.driver.enqueue(handle.stream, "kernel", run)
