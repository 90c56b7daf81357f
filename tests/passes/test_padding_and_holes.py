"""Padding is zeros, which an infinity turns to NaN; the holes of a base dilation are no terms at all.

Neither may depend on a size, a strategy or a device.
"""

import numpy as np
import pytest
from jax import lax
from support.pipeline import fused, module_of
from support.products import einsum, operands_for, random_convolution, shapes_for, with_specials

import hlow
from hlow.ir import Module, Op, build
from hlow.ir.attributes import WindowAxis
from hlow.ir.dtypes import F32

WAYS = [("cpu", "auto"), ("cpu", "naive"), ("cuda-sim", "packed"), ("cuda-sim", "blas")]
EVERY_WAY = [("interpreter", "auto"), *WAYS]


def convolution(x, kernel, window, groups=1):
    """Of arrays with features last."""
    fields = {"size": "{0.size}", "stride": "{0.stride}", "pad": "{0.low}_{0.high}", "lhs_dilate": "{0.base_dilation}"}
    fields |= {"rhs_dilate": "{0.window_dilation}", "rhs_reversal": "{0.reversed:d}"}
    text = " ".join(f"{name}={'x'.join(map(form.format, window))}" for name, form in fields.items())
    dims, axes = [x[0], *map(WindowAxis.positions, window, x[1:]), kernel[-1]], "012"[: len(window)]
    return module_of(f"""x = f32{list(x)} parameter(0)  w = f32{list(kernel)} parameter(1)
        ROOT y = f32{dims} convolution(x, w), window={{{text}}}, dim_labels=b{axes}f_{axes}io->b{axes}f,
            feature_group_count={groups}""")


def by_definition(x, kernel, w, groups):
    length, (_, inputs, outputs) = x.shape[1], kernel.shape
    y = np.zeros((len(x), w.positions(length), outputs), np.float32)
    for point, tap in np.ndindex(y.shape[1], w.size):
        place = point * w.stride + (w.size - 1 - tap if w.reversed else tap) * w.window_dilation - w.low
        is_padding = not 0 <= place <= (length - 1) * w.base_dilation
        if is_padding or place % w.base_dilation == 0:
            row = np.zeros((len(x), x.shape[2])) if is_padding else x[:, place // w.base_dilation]
            with np.errstate(invalid="ignore"):
                terms = row.reshape(-1, groups, inputs, 1) * kernel[tap].reshape(inputs, groups, -1).swapaxes(0, 1)
                y[:, point] += terms.sum(2).reshape(-1, outputs)
    return y


def check_every_way(module, ways=WAYS, reference=None):
    reference = reference or hlow.compile(module, "interpreter")
    programs = {way: hlow.compile(module, way[0], dot_strategy=way[1]) for way in ways}
    for seed in range(3):
        arrays = with_specials(operands_for(module.entry), seed)
        (want,) = reference(*arrays)
        for way, run in programs.items():
            np.testing.assert_array_equal(run(*arrays)[0], want, err_msg=str(way))


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(8, 8, 8), (1, 1, 1), (4, 10, 2)])
@pytest.mark.parametrize(
    "w",
    [
        WindowAxis(3, 1, 2, 2),
        WindowAxis(3, 1, 2, 1, 2),
        WindowAxis(2, 1, 6, 7, 5, 1, True),
        WindowAxis(7, 2, 4, -1, 3, 2),
        WindowAxis(9, 4, -1, 5, 6, 3, True),
    ],
    ids=str,
)
def test_one_axis_by_definition(w, inputs, outputs, groups):
    module = convolution((2, 9, inputs), (w.size, inputs // groups, outputs), [w], groups)
    check_every_way(module, EVERY_WAY, lambda x, kernel: [by_definition(x, kernel, w, groups)])


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_and_grouping(seed):
    entry = build.trace("main", *random_convolution(np.random.default_rng(seed), F32, F32))
    check_every_way(Module("m", entry), WAYS[seed % 2 :: 2])


def test_a_depthwise_input_gradient_is_one_kernel():
    module = convolution((2, 5, 6, 24), (3, 3, 1, 24), [WindowAxis(3, 1, 2, 1, 2), WindowAxis(3, 1, -1, 4, 3)], 24)
    assert sum(x.op is Op.FUSION for x in fused(module).nodes) == 1
    check_every_way(module, WAYS[:1])


def test_a_large_transposed_convolution():
    check_every_way(convolution((2, 32, 32, 32), (3, 3, 32, 32), [WindowAxis(3, 1, 2, 1, 2)] * 2), WAYS[:1])


@pytest.mark.parametrize(("device", "strategy"), EVERY_WAY)
def test_holes_are_skipped_as_on_xla(device, strategy):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), [(0, 0)] * 2, (2, 3))

    x, w = np.ones((1, 4, 4, 5), np.float32), np.ones((4, 4, 3, 3), np.float32)
    w[0, 0, 0, 0], w[1, 0, 1, 2] = np.inf, np.nan
    (y,) = hlow.compile(hlow.lower(convolve, x, w), device, dot_strategy=strategy)(x, w)
    np.testing.assert_array_equal(y, convolve(x, w))


def test_a_reversed_kernel_meets_the_padding_too():
    def convolve(x, w):
        return lax.conv_general_dilated(x, lax.rev(w, [2]), (1,), [(2, 2)])

    check_every_way(hlow.lower(convolve, np.ones((2, 4, 5), np.float32), np.ones((4, 4, 3), np.float32)))


def test_an_empty_input_is_all_padding():
    w = WindowAxis(2, 1, 2, 1, 2)
    check_every_way(convolution((1, 0, 2), (2, 2, 4), [w]), EVERY_WAY, lambda *xs: [by_definition(*xs, w, 1)])


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_padding_starts_at_a_dynamic_size(device):
    text = """x = f32[1,<=6,1] parameter(0)  w = f32[3,1,1] parameter(1)
        y = f32[1,<=13,1] convolution(x, w), window={size=3 pad=2_2 lhs_dilate=2}, dim_labels=b0f_0io->b0f"""
    x, kernel = np.ones((1, 3, 1), np.float32), np.float32([1, 1, np.inf]).reshape(3, 1, 1)
    want = by_definition(x, kernel, WindowAxis(3, 1, 2, 2, 2), 1)
    np.testing.assert_array_equal(hlow.compile(text, device)(x, kernel)[0], want)


@pytest.mark.parametrize("w", [WindowAxis(40, 1, 39, 39, 16), WindowAxis(40, 7, 9, 9, 16, 3)], ids=str)
def test_the_count_of_convolutions_does_not_grow_with_the_dilation(w):
    entry = fused(convolution((1, 9, 9, 2), (40, 40, 2, 4), [w, w]))
    products = [x for each in entry.call_graph() for x in each.nodes if x.op is Op.CONVOLUTION]
    assert 1 <= len(products) <= 4
    assert all(axis.base_dilation == 1 for x in products for axis in x.attrs["window"])


@pytest.mark.parametrize("spec", ["mk,kn", "km,nk"])
@pytest.mark.parametrize("sizes", [(7, 9, 19), (37, 131, 5)])
def test_what_fills_a_tile_of_a_dot_is_never_seen(spec, sizes):
    entry = build.trace("main", shapes_for(spec, F32, **dict(zip("mkn", sizes))), lambda x, y: einsum(spec, x, y))
    check_every_way(Module("m", entry))


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_complex_infinities(device):
    text = """x = c64[1,2,2] parameter(0)  w = c64[1,2,4] parameter(1)
        y = c64[1,4,4] convolution(x, w), window={size=1 pad=1_0 lhs_dilate=2}, dim_labels=b0f_0io->b0f"""
    (y,) = hlow.compile(text, device)(
        np.full((1, 2, 2), 1 + 2j, np.complex64), np.full((1, 2, 4), np.inf, np.complex64)
    )
    np.testing.assert_array_equal([y.real[0, :, 0], y.imag[0, :, 0]], [[np.nan, np.inf, 0, np.inf]] * 2)


@pytest.mark.parametrize("reducer", ["add", "max"])
@pytest.mark.parametrize(
    "window", ["size=3 pad=2_2 lhs_dilate=2", "size=4 stride=3 pad=5_1 rhs_dilate=2", "size=40 pad=39_0"]
)
def test_pools_are_the_same_everywhere(reducer, window):
    initial = {"add": "0", "max": "-inf"}[reducer]
    pool = f"x = f32[40] parameter(0)  z = f32[] constant({initial})\n"
    pool += f"y = reduce-window(x, z), window={{{window}}}, to_apply={reducer}"
    x = np.arange(40, dtype=np.float32) % 7
    x[[0, 20, 21, 39]] = np.inf, -np.inf, -np.inf, np.nan
    want, *others = (hlow.compile(module_of(pool), device)(x)[0] for device in ("interpreter", "cpu", "cuda-sim"))
    np.testing.assert_array_equal(others, [want, want])
