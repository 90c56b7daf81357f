"""Seeded random JAX programs, of a few everyday steps each, that can be made at any size.

A step takes an array, one of its axes, and a source of choices. Each step has a source of its own, so a program does
the same things at every size.
"""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ELEMENTS = 8_000, 60_000  # the least and most, at scale 1
SHORT_AXES = [2, 3, 3, 4, 5, 8, 10, 16, 17, 28, 32, 50, 64, 100, 128]
DTYPES = ["float32"] * 9 + ["float64"] * 2 + ["bfloat16", "float16"]


class Context:
    """What a step may use: choices, and arrays that the compiler cannot see into."""

    def __init__(self, seed, noise):
        self.choice, self.noise = random.Random(seed).choice, noise

    def floats(self, like, *shape):
        self.noise.append(("normal", shape, like.dtype))
        return self.noise.take()

    def indices(self, below, *shape):
        self.noise.append((below, shape, np.int32))
        return self.noise.take()


def at(axis, index):
    return (slice(None),) * axis + (index,)


def last(x, axis):
    return jnp.moveaxis(x, axis, -1)


def wide(x):
    """In a type that FFTs and solvers take."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def activation(x, axis, c):
    names = "relu gelu silu sigmoid softplus tanh elu"
    return getattr(jax.nn, c.choice(names.split()))(x * c.floats(x, x.shape[-1]) + 0.5)


def formula(x, axis, c):
    y = c.floats(x, *x.shape)
    return c.choice(
        [
            lambda: jnp.sin(x) * jnp.cos(y),
            lambda: jnp.exp(-(jnp.tanh(x - y) ** 2)),
            lambda: jnp.sqrt(x * x + y * y + 1),
            lambda: jnp.log1p(jnp.abs(x)) / (1 + y * y),
            lambda: jnp.arctan2(x, y),
            lambda: (jnp.abs(x) + 1) ** jnp.tanh(y),
            lambda: jnp.where(x > y, x, 0.1 * y),
            lambda: jnp.clip(jnp.round(x * 8), -7, 7) / 8 + x % 1.5,
            lambda: jnp.polyval(jnp.arange(1, 8, dtype=x.dtype), jnp.tanh(x)),
            lambda: jnp.logaddexp(x, y),
            lambda: jax.scipy.special.erf(x) + jax.scipy.special.gammaln(jnp.abs(y) + 1),
            lambda: jnp.abs(jnp.exp(1j * wide(x)) + wide(y)),
        ]
    )()


def integers(x, axis, c):
    n = (x * 100).astype(c.choice([jnp.int32, jnp.int32, jnp.int64, jnp.int8, jnp.uint8]))
    return x + c.choice([lambda: n // 7 + n % 5, lambda: (n ^ (n >> 3)) * 31, lambda: n.sum(axis, keepdims=True)])()


def noise(x, axis, c):
    key = jax.random.key(c.indices(100))
    how = c.choice([jax.random.normal, jax.random.uniform, lambda k, s, _: jax.random.bernoulli(k, 0.9, s)])
    return x * how(key, x.shape, x.dtype)


def reduce(x, axis, c):
    how = c.choice([jnp.sum, jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.var, jnp.argmax, jnp.linalg.norm])
    others = tuple(d for d in range(x.ndim) if d != axis)
    axes = axis if how in (jnp.argmax, jnp.linalg.norm) else c.choice([axis, axis, others, None])
    total = how(x, axis=axes, keepdims=True)
    return c.choice([lambda: total, lambda: x - total])()


def normalise(x, axis, c):
    return c.choice([jax.nn.softmax, jax.nn.log_softmax, jax.nn.standardize, jax.nn.logsumexp])(x, axis=axis)


def running(x, axis, c):
    return c.choice([lax.cumsum, lax.cumsum, lax.cummax, lax.cumlogsumexp])(x, axis, c.choice([False, False, True]))


def transpose(x, axis, c):
    return c.choice([lambda: x.T, lambda: last(x, axis), lambda: jnp.swapaxes(x, 0, axis)])()


def move(x, axis, c):
    return c.choice(
        [
            lambda: jnp.flip(x, axis),
            lambda: jnp.roll(x, 1, axis) + jnp.roll(x, -1, axis) - 2 * x,
            lambda: jnp.roll(x, c.indices(9), axis),
            lambda: jnp.repeat(x, c.choice([2, 3]), axis),
            lambda: jnp.tile(x, 2),
            lambda: jnp.diff(x, axis=axis),
            lambda: jnp.gradient(x, axis=axis),
            lambda: x[at(axis, slice(None, None, c.choice([2, 3])))],
            lambda: jnp.tril(jnp.atleast_2d(x)),
            lambda: jnp.concatenate([x, x * x], axis),
            lambda: jnp.stack([x, -x, x * x], c.choice([0, axis, -1])),
            lambda: lax.dynamic_slice_in_dim(x, c.indices(2), x.shape[axis] - 1, axis),
        ]
    )()


def pad(x, axis, c):
    widths = [(c.choice([1, 2]),) * 2 if d == axis or d == x.ndim - 1 else (0, 0) for d in range(x.ndim)]
    return jnp.pad(x, widths, c.choice(["constant", "constant", "edge", "reflect", "wrap"]))


def pairs(x, axis, c):
    """Even and odd elements, mixed and interleaved again, as in a rotary embedding or a wavelet."""
    n = x.shape[axis] // 2 * 2
    even, odd = x[at(axis, slice(0, n, 2))], x[at(axis, slice(1, n, 2))]
    return jnp.stack([even + odd, even - odd], axis + 1).reshape(*x.shape[:axis], n, *x.shape[axis + 1 :])


def gather(x, axis, c):
    n = x.shape[axis]
    if c.choice([True, False, False]):
        return jnp.take_along_axis(x, c.indices(n, *x.shape), axis)
    return x[at(axis, c.indices(n, max(n // c.choice([1, 1, 4]), 1)))]


def scatter(x, axis, c):
    n, how = x.shape[axis], c.choice(["add", "add", "set", "max"])
    base = c.choice([lambda: x, lambda: jnp.zeros_like(x[at(axis, slice(n // 3 + 1))])])()
    return getattr(base.at[at(axis, c.indices(base.shape[axis], n))], how)(x * 2)


def update(x, axis, c):
    index = c.choice([0, -1, slice(1, -1), slice(None, None, 2), c.indices(x.shape[axis])])
    return getattr(x.at[at(axis, index)], c.choice(["set", "add"]))(1.5)


def bins(x, axis, c):
    count = c.choice([10, 64, 1000])
    edges = jnp.linspace(-3, 3, count, dtype=wide(x).dtype)
    return c.choice(
        [
            lambda: jnp.histogram(wide(x), edges, weights=wide(x))[0],
            lambda: jnp.interp(wide(x), edges, jnp.sin(edges)),
            lambda: jax.ops.segment_sum(x.ravel(), c.indices(count, x.size), count),
            lambda: jax.nn.one_hot(c.indices(x.shape[axis], *last(x, axis).shape[:-1]), x.shape[axis]) * last(x, axis),
        ]
    )()


def order(x, axis, c):
    return c.choice(
        [
            lambda: jnp.sort(x, axis),
            lambda: x + jnp.argsort(x, axis),
            lambda: jnp.median(x, axis),
            lambda: lax.top_k(last(x, axis), min(x.shape[axis], c.choice([1, 5, 40])))[0],
            lambda: x + jnp.lexsort([x, jnp.round(x)], axis),
            lambda: x.ravel()[jnp.nonzero(x.ravel() > 0, size=x.size // 2 + 1)],
        ]
    )()


def pool(x, axis, c):
    size, is_2d = c.choice([2, 2, 3, 3, 5, 9]), c.choice([True, False])
    pooled = {axis, max(axis - is_2d, 0)}
    stride = c.choice([1, 2, size])
    sizes, strides = ([n if d in pooled else 1 for d in range(x.ndim)] for n in (size, stride))
    initial, op = c.choice([(0.0, lax.add), (-np.inf, lax.max)])
    return lax.reduce_window(x, initial, op, sizes, strides, "SAME")


def dense(x, axis, c):
    n = x.shape[axis]
    columns = min(c.choice([1, 3, 10, 32, 64, 200]), 4 * n)
    y = jnp.tensordot(x, c.floats(x, n, columns), (axis, 0)) * n**-0.5
    return c.choice([lambda: y, lambda: jnp.moveaxis(y, -1, axis)])()


def gram(x, axis, c):
    """Every pair along the shorter of the last two axes."""
    x = jnp.atleast_2d(x)
    x = x if x.shape[-2] <= x.shape[-1] else x.mT
    return c.choice(
        [
            lambda: x @ x.mT / x.shape[-1],
            lambda: jax.nn.softmax(x @ x.mT / x.shape[-1]) @ x,
            lambda: ((x[..., :, None, :] - x[..., None, :, :]) ** 2).mean(-1),
        ]
    )()


def convolve(x, axis, c):
    x = (
        x.reshape((1, -1, 1))
        if x.ndim == 1
        else x[None]
        if x.ndim == 2
        else x.reshape(-1, *x.shape[1 - min(x.ndim, 4) :])
    )
    layout = c.choice(["NHWC", "NCHW"])
    channels = x.shape[layout.index("C") if layout == "NCHW" else -1]
    if channels > 128:
        x, channels = x[:, None] if layout == "NCHW" else x[..., None], 1
        x = x if x.ndim <= 4 else x.reshape(-1, 1, *x.shape[-2:]) if layout == "NCHW" else x.reshape(-1, *x.shape[-3:])
    rank, size, groups = x.ndim - 2, c.choice([1, 3, 3, 5]), c.choice([1, 1, channels])
    outputs = channels if groups > 1 else min(c.choice([1, 8, 32]), 8 * channels)
    layout, spatial = layout.replace("H", "") if rank == 1 else layout, "HW"[-rank:]
    kernel = c.floats(x, *[size] * rank, channels // groups, outputs) * (channels // groups * size**rank) ** -0.5
    strides, numbers = [c.choice([1, 1, 2])] * rank, (layout, spatial + "IO", layout)
    if groups == 1 and c.choice([True, False, False, False]):
        return lax.conv_transpose(x, kernel, strides, "SAME", dimension_numbers=numbers)
    return lax.conv_general_dilated(x, kernel, strides, "SAME", dimension_numbers=numbers, feature_group_count=groups)


def resize(x, axis, c):
    axis = axis if x.shape[axis] <= 128 else int(np.argmin(x.shape))
    method = c.choice(["nearest", "linear"]) if x.shape[axis] <= 128 else "nearest"
    return jax.image.resize(x, [2 * n if d == axis else n for d, n in enumerate(x.shape)], method)


def spectrum(x, axis, c):
    x, n = wide(x), x.shape[axis]
    if c.choice([True, False]):
        return jnp.abs(jnp.fft.fft(x, axis=axis) + 1) * n**-0.5
    return jnp.fft.irfft(jnp.fft.rfft(x, axis=axis) * 0.5j, n, axis)


def matrices(x, axis, c):
    """A batch of small matrices."""
    n = c.choice([2, 3, 4, 8, 20])
    a = jnp.resize(wide(x), (x.size // (n * n) + 1, n, n))
    positive = a @ a.mT + jnp.eye(n, dtype=a.dtype)
    solve = jnp.linalg.solve
    return c.choice([lambda: positive, lambda: jnp.linalg.cholesky(positive), lambda: solve(positive, a[..., :1])])()


def recurrence(x, axis, c):
    def step(state, row):
        state = 0.9 * state + jnp.tanh(row - state)
        return state, state

    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(step, jnp.zeros_like(rows[0]), rows, reverse=c.choice([False, False, True]))[1]


def iterate(x, axis, c):
    return lax.fori_loop(0, c.choice([3, 10]), lambda _, u: 0.5 * u + 0.25 * (jnp.roll(u, 1, axis) + x), x)


def branch(x, axis, c):
    return lax.cond(x.ravel()[0] > 0, lambda: x * 2, lambda: jnp.abs(x) - x.mean(axis, keepdims=True))


STEPS = [
    *[activation, formula, reduce, move] * 3,
    *[normalise, transpose, gather, scatter, pool, dense, convolve, order] * 2,
    *[
        integers,
        noise,
        running,
        pad,
        pairs,
        update,
        bins,
        gram,
        resize,
        spectrum,
        matrices,
        recurrence,
        iterate,
        branch,
    ],
]


class _Noise(list):
    """The arrays that steps ask for: first only listed, then given."""

    def __init__(self, given=None):
        self.given = given

    def take(self):
        _, shape, dtype = self[-1]
        return jnp.zeros(shape, dtype) if self.given is None else self.given[len(self) - 1]


class Program(NamedTuple):
    description: str
    function: object
    arguments: list


def _array(rng, below, shape, dtype):
    values = rng.standard_normal(shape, np.float32) if below == "normal" else rng.integers(0, below, shape)
    return np.asarray(values).astype(dtype)


def _shape(choices, scale):
    """Some short axes, and one that takes up the rest of the size."""
    elements, dims = choices.randint(*ELEMENTS), []
    for _ in range(choices.choice([0, 1, 1, 1, 2, 2, 3])):
        dims.append(choices.choice([n for n in SHORT_AXES if 4 * n * math.prod(dims) <= elements] or [2]))
    long = max(elements // math.prod(dims), 2)
    long = 1 << long.bit_length() - 1 if choices.random() < 0.4 else long
    dims.insert(choices.choice([0, 0, len(dims), choices.randint(0, len(dims))]), long * scale)
    return tuple(dims)


def program(seed, scale=1):
    """It must be traced with 64-bit types on."""
    choices = random.Random(seed)
    shape, dtype = _shape(choices, scale), jnp.dtype(choices.choice(DTYPES))
    steps = [(choices.choice(STEPS), choices.random(), choices.random()) for _ in range(choices.choice([1, 2, 2, 3]))]
    transforms = choices.choice([[], [], [], ["grad"], ["grad"], ["vmap"], ["vmap", "grad"]])
    transforms = [name for name in transforms if name != "vmap" or len(shape) > 1]

    def run(x, noise):
        def chain(x):
            for step, where, own_seed in steps:
                x = x if x.size > 1 else jnp.resize(x, 2)
                axes = [d for d, n in enumerate(x.shape) if n > 1]
                x = step(x, axes[int(where * len(axes))], Context(own_seed, noise)).astype(dtype)
            return x

        forward = jax.vmap(chain) if "vmap" in transforms else chain
        return jax.value_and_grad(lambda x: (forward(x) ** 2).sum())(x) if "grad" in transforms else forward(x)

    wanted = _Noise()
    jax.eval_shape(lambda x: run(x, wanted), jax.ShapeDtypeStruct(shape, dtype))
    rng = np.random.default_rng(seed)
    arguments = [_array(rng, *each) for each in [("normal", shape, dtype), *wanted]]
    description = " ".join([f"{dtype}{list(shape)}", *transforms, *[step.__name__ for step, _, _ in steps]])
    return Program(description, lambda x, *given: run(x, _Noise(given)), arguments)
