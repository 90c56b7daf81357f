"""Every kind of kernel gives the same bits on any number of threads, on numbers whose sums depend on their order."""

import numpy as np
import pytest
from support.fences import Fenced, Fences
from support.guarded import bits_of
from support.pipeline import cpu_code, module_of, normalised

import hlow
from hlow.backends.cpu.emitters.kernels import KernelEmitter

ZERO = "f32[] constant(0)"
LESS = "{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = compare(a, b), direction=LT }"
BY_SUM = """{ a = f32[] parameter(0)  b = f32[] parameter(1)
    ROOT r = compare(subtract(a, b), f32[] constant(0)), direction=LT }"""
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}"
SAME = "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"
SOLVE = "left_side=true, lower=true, unit_diagonal=true, transpose_a=NO_TRANSPOSE"


def x(dims, number=0, dtype="f32"):
    return f"{dtype}[{dims}] parameter({number})"


def total(operand, axes):
    return f"reduce({operand}, {ZERO}), dimensions={{{axes}}}, to_apply=add"


def running(dims, size, pad):
    return f"y = reduce-window({x(dims)}, {ZERO}), window={{size={size} pad={pad}}}, to_apply=add"


# For each case, a word in the name of the kernel that must be shared among threads, and the program.
CASES = {
    "elementwise": ("loop", f"y = tanh(add(multiply({x(300007)}, {x(300007, 1)}), {x(300007, 2)}))"),
    "transpose": ("transpose", f"y = transpose({x('1401,1023')}), dimensions={{1,0}}  z = exponential(y)"),
    "gather": ("loop", f"""y = gather({x("100,64")}, {x("9001,1", 1, "s32")}), offset_dims={{1}},
        collapsed_slice_dims={{0}}, start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1,64}}"""),
    "update": ("update", f"""i = {x("", 2, "s32")}
        y = dynamic-update-slice({x("1100,1001")}, {x("1000,900", 1)}, i, i)"""),
    "tiny axis": ("unrolled", f"p = {x('400003,1')}  y = concatenate(p, negate(p), multiply(p, p)), dimensions={{1}}"),
    "whole sum": ("reduc", f"y = {total(x(3000017), 0)}"),
    "row sums": ("reduc", f"y = {total(x('2003,1001'), 1)}"),
    "few long rows": ("reduc", f"y = {total(x('3,700001'), 1)}"),
    "column sums": ("reduc", f"y = {total(x('1001,2003'), 0)}"),
    "few long columns": ("reduc", f"y = {total(x('300007,7'), 0)}"),
    "few wide rows": ("loop", f"""b = f32[17,50021] broadcast({x(50021)}), dimensions={{1}}
        y = add({x("17,50021", 1)}, b)"""),
    "flat transpose": ("transpose", f"y = transpose({x('50021,17')}), dimensions={{1,0}}  z = exponential(y)"),
    "vector by matrix": ("reduc", f"""y = f32[3001] dot({x(801)}, {x("801,3001", 1)}),
        lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"""),
    "few scans": ("scan in blocks", running("9,100003", "1x100003", "0_0x100002_0")),
    "pooling": ("loop", f"y = reduce-window({x('8,130,130,16')}, {ZERO}), window={{size=1x3x3x1}}, to_apply=add"),
    "softmax": ("rows (", f"""e = exponential({x("1003,517")})
        s = {total("e", 1)}
        b = f32[1003,517] broadcast(s), dimensions={{0}}
        y = divide(e, b)"""),
    "attention": ("rows (", f"""s = f32[1030,1030] dot({x("1030,32")}, {x("32,1030", 1)}), {DOT}
        y = f32[1030,32] dot(tanh(s), {x("1030,32", 2)}), {DOT}"""),
    "scan": ("scan", running("301,2003", "1x2003", "0_0x2002_0")),
    "long scan": ("scan in blocks", running(1100003, 1100003, "1100002_0")),
    "scan of columns": ("scan across lanes", running("301,4099", "301x1", "300_0x0_0")),
    "matrix by vector": ("reduc", f"y = f32[1501] dot({x('1501,1003')}, {x(1003, 1)}), {DOT}"),
    "dot": ("gemm", f"y = f32[301,277] dot({x('301,1100')}, {x('1100,277', 1)}), {DOT}"),
    "split-K dot": ("gemm", f"y = f32[17,33] dot({x('17,40001')}, {x('40001,33', 1)}), {DOT}"),
    "batched dot": ("gemm", f"y = f32[61,40,45] dot({x('61,40,50')}, {x('61,50,45', 1)}), {BATCHED}"),
    "bf16 dot": ("gemm", f"y = f32[301,277] dot({x('301,515', 0, 'bf16')}, {x('515,277', 1, 'bf16')}), {DOT}"),
    "convolution": ("gemm", f"y = f32[3,33,31,40] convolution({x('3,33,31,24')}, {x('3,3,24,40', 1)}), {SAME}"),
    "depthwise": ("convolution", f"""y = f32[3,65,63,48] convolution({x("3,65,63,48")}, {x("3,3,1,48", 1)}), {SAME},
        feature_group_count=48"""),
    "short sorts": ("key sort", f"y = sort({x('1001,100')}), dimensions={{1}}, to_apply={LESS}"),
    "long sort": ("radix sort in", f"y = sort({x(300007)}), dimensions={{0}}, to_apply={LESS}"),
    "merge sort": ("merge sort", f"y = sort({x('101,500')}), dimensions={{1}}, to_apply={BY_SUM}"),
    "top-k": ("top-k", f"y = topk({x('301,2003')}), k=7"),
    "long top-k": ("top-k in parts", f"y = topk({x(2000003)}), k=20"),
    "scatter": ("scatter", f"""y = scatter({x("16,50,32")}, {x("16,2000,1", 1, "s32")}, {x("16,2000,32", 2)}),
        update_window_dims={{2}}, inserted_window_dims={{1}}, scatter_dims_to_operand_dims={{1}}, index_vector_dim=2,
        input_batching_dims={{0}}, scatter_indices_batching_dims={{0}}, to_apply=add"""),
    "collisions": ("scatter in bands", f"""y = scatter({x("50,512")}, {x("3001,1", 1, "s32")}, {x("3001,512", 2)}),
        update_window_dims={{1}}, inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=1,
        to_apply=add"""),
    "pooling's gradient": ("select-and-scatter", f"""y = select-and-scatter({x("8,65,65,16")}, {x("8,32,32,16", 1)},
        {ZERO}), window={{size=1x3x3x1 stride=1x2x2x1}}, select={LESS}, scatter=add"""),
    "fft": ("fft", f"y = fft({x('301,360', 0, 'c64')}), fft_type=FFT, fft_length={{360}}"),
    "small cholesky": ("small", f"y = cholesky({x('3001,9,9')}), lower=true"),
    "cholesky": ("tiled cholesky", f"y = cholesky({x('31,70,70')}), lower=true"),
    "triangular solve": ("tiled triangular", f"y = triangular-solve({x('9,70,70')}, {x('9,70,200', 1)}), {SOLVE}"),
}  # fmt: skip


def argument_for(shape, rng):
    if shape.dtype.is_integer:
        return np.asarray(rng.integers(0, 50, shape.dims), shape.dtype.numpy)
    values = rng.standard_normal(shape.dims, np.float32)
    if shape.rank == 3 and shape.dims[1] == shape.dims[2]:  # a factorisation needs a heavy diagonal
        values = values / shape.dims[1] + 3 * np.eye(shape.dims[1])
    return values.astype(shape.dtype.numpy)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_the_same_bits_on_any_threads(name, monkeypatch):
    (kernel, text), strategies, choose = CASES[name], [], KernelEmitter.strategy
    module, rng = module_of(text), np.random.default_rng(0)
    arguments = [argument_for(shape, rng) for shape in module.entry.parameter_shapes]
    monkeypatch.setattr(KernelEmitter, "strategy", lambda *given: strategies.append(choose(*given)) or strategies[-1])
    program = Fenced(normalised(module), threads=64)
    backwards = program.run(arguments, Fences(at_end=True, poison=0xFF), backwards=True)
    shared = {each.name for each in strategies if any(phase.is_shared for phase in each.phases)}
    assert any(kernel in each for each in shared), {each.name for each in strategies}
    assert max(program.task_counts) >= 3 and not any(np.isnan(y).any() for y in backwards)
    for threads in 1, 2, 3, 8:
        assert bits_of(hlow.compile(module, "cpu", threads=threads)(*arguments)) == bits_of(backwards), threads


@pytest.mark.parametrize(
    "name",
    [
        *("few wide rows", "flat transpose", "whole sum", "few long rows", "column sums", "few long columns"),
        *("vector by matrix", "matrix by vector", "softmax", "attention", "few scans", "scan of columns"),
    ],
)
def test_a_large_kernel_keeps_dozens_of_threads_busy(name):
    strategies = cpu_code(CASES[name][1], threads=64).kernels.strategies.values()
    heaviest = max((phase for each in strategies for phase in each.phases), key=lambda phase: phase.cost)
    assert heaviest.tasks(64) >= 32
