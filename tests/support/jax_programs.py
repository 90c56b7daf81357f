"""Random JAX functions: compositions of `jax.numpy` and `lax` under `grad`, `vmap`, `scan`, `while` and `cond`.

A function makes its choices while it is traced, from a seed of its own, so tracing it again gives the same program.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = [jnp.float32] * 6 + [jnp.float64, jnp.float64, jnp.bfloat16, jnp.float16]
INTEGERS = [jnp.int32] * 4 + [jnp.int8, jnp.int16, jnp.int64, jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64]
DTYPES = FLOATS * 2 + INTEGERS + [jnp.bool_, jnp.complex64]
SIZES = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17]
LARGE_SIZES = [31, 33, 64, 65, 127, 130, 257, 1025, 4099]
MOST_ELEMENTS = 150_000


def _named(module, names):
    return [getattr(module, name) for name in names.split()]


ON_FLOATS = [
    *_named(jnp, "negative abs sign floor ceil rint trunc sqrt square reciprocal nan_to_num isnan isfinite signbit"),
    *_named(jnp, "exp expm1 log log1p log2 exp2 sin cos tan tanh cbrt arctan arcsinh sinh"),
    *_named(jax.nn, "relu relu6 sigmoid softplus gelu silu elu leaky_relu hard_tanh"),
    *_named(lax, "rsqrt erf round stop_gradient"),
    lambda x: x**3,
    lambda x: x**-2,
    lambda x: x**0.5,
    lambda x: lax.reduce_precision(x, 5, 3),
    lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype),
    lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype),
]
ON_INTEGERS = [*_named(jnp, "negative abs sign invert square"), lax.population_count, lax.clz]
ON_COMPLEX = _named(jnp, "negative conj real imag abs square")
ON_ANY_TWO = _named(jnp, "add add multiply multiply equal not_equal")
ON_TWO_REALS = _named(jnp, "subtract subtract maximum minimum less greater_equal")
ON_TWO_FLOATS = _named(jnp, "divide divide fmax copysign power arctan2 hypot logaddexp fmod mod")
ON_TWO_INTEGERS = [
    *_named(jnp, "floor_divide mod bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
    *_named(lax, "div rem shift_right_logical"),
]


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_integer(x):
    return jnp.issubdtype(x.dtype, jnp.integer)


def data(rng, shape, dtype, flavour):
    """Small `whole` numbers, whose sums are exact; `ordinary` ones; or those with `special` values among them."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "c":
        return np.stack([data(rng, shape, np.float32, flavour) for _ in "ri"], -1).view(dtype).reshape(shape)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values, edges = rng.integers(-4, 9, shape), np.array([info.min, info.max, info.max // 2 + 1, info.bits], dtype)
    else:
        info = jnp.finfo(dtype)
        values = rng.normal(0, 2, shape) if flavour == "ordinary" else rng.integers(-3, 4, shape)
        extremes = [info.max, info.min, info.tiny, info.smallest_subnormal]
        edges = np.array([np.nan, np.inf, -np.inf, -0.0, -0.0, 0.5, -2.5, *map(float, extremes)]).astype(dtype)
    share = rng.choice([0.02, 0.3]) if flavour == "special" else 0
    return np.where(rng.random(shape) < share, rng.choice(edges, shape), np.asarray(values).astype(dtype))


def cast(x, dtype):
    return (x.real if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating) else x).astype(dtype)


def fit(x, shape, dtype):
    """An array of this shape and type, from the elements of `x`."""
    x, size = cast(x, dtype), math.prod(shape)
    if x.shape == tuple(shape):
        return x
    if not x.size:
        return lax.full(shape, 1, dtype)
    if x.shape == tuple(shape)[len(shape) - x.ndim :]:
        return lax.broadcast(x, shape[: len(shape) - x.ndim])
    flat = lax.broadcast(x, [-(-size // x.size)]).reshape(-1) if x.size < size else x.reshape(-1)
    return lax.slice(flat, [0], [size]).reshape(shape)


class Block:
    """The values of one function so far. Each public method below `run` is a step: it makes more from one of them."""

    def __init__(self, seed, values, flavour, depth=0, is_differentiated=False):
        self.random, self.values, self.flavour = random.Random(seed), list(values), flavour
        self.depth, self.is_differentiated = depth, is_differentiated
        self.choice, self.between = self.random.choice, self.random.randint

    def _chance(self, share):
        return self.random.random() < share

    def _any(self):
        return self.values[-1] if self._chance(0.65) else self.choice(self.values)

    def _constant(self, shape, dtype):
        shape = shape if math.prod(shape) < 100 and self._chance(0.4) else ()
        return jnp.asarray(data(np.random.default_rng(self.between(0, 999)), shape, dtype, self.flavour))

    def _like(self, shape, dtype):
        alike = [x for x in self.values if x.shape == tuple(shape)]
        if self._chance(0.15):
            return fit(self._constant(shape, dtype), shape, dtype)
        return fit(self.choice(alike if alike and self._chance(0.8) else self.values), shape, dtype)

    def _other(self, x):
        return self._like(x.shape, x.dtype)

    def _real(self, x):
        return x if is_float(x) or is_integer(x) else cast(x, self.choice(FLOATS + INTEGERS))

    def _float(self, x):
        return x if is_float(x) else cast(x, self.choice(FLOATS))

    def _with_axis(self, x):
        """It with at least one axis and one element, and one of its axes."""
        x = x if x.ndim and x.size else fit(x, [self.choice(SIZES)], x.dtype)
        return x, self.random.randrange(x.ndim)

    def _indices(self, shape, reach):
        """Mostly within `reach`, and some outside at either end."""
        mixed = self._like(shape, jnp.int32) + lax.iota(jnp.int32, math.prod(shape)).reshape(shape) * self.between(0, 3)
        return mixed if self._chance(0.2) else lax.rem(mixed, np.int32(reach + 2))

    def _function(self, *results, is_differentiated=False):
        """A random function that may use our values too. It returns arrays like `results`, or else any one array."""
        seed, known = self.random.getrandbits(32), [self.choice(self.values)]

        def function(*arguments):
            inner = Block(seed, [*known, *arguments], self.flavour, self.depth + 1, is_differentiated)
            inner.is_differentiated |= self.is_differentiated
            last = inner.run(inner.between(1, 3))
            made = [fit(inner._any() if i else last, x.shape, x.dtype) for i, x in enumerate(results)]
            return tuple(made) if results else last

        return function

    def run(self, count):
        for _ in range(count):
            step = self.choice(TRANSFORMS if self._chance([0.25, 0.15, 0][min(self.depth, 2)]) else STEPS)
            made = jax.tree.leaves(step(self, self._any()))
            self.values += [lax.convert_element_type(x, x.dtype) for x in made if x.size <= MOST_ELEMENTS]
        return self.values[-1]

    # Elementwise.

    def unary(self, x):
        if x.dtype == bool:
            return ~x
        return self.choice(ON_FLOATS if is_float(x) else ON_INTEGERS if is_integer(x) else ON_COMPLEX)(x)

    def binary(self, x):
        own = ON_TWO_REALS + ON_TWO_FLOATS if is_float(x) else ON_TWO_REALS + ON_TWO_INTEGERS if is_integer(x) else []
        shape = [n if self._chance(0.85) else 1 for n in x.shape]
        return self.choice(ON_ANY_TWO + own)(*self.random.sample([x, self._like(shape, x.dtype)], 2))

    def convert(self, x):
        return cast(x, self.choice(DTYPES))

    def where(self, x):
        y = self._real(x)
        if self._chance(0.2):
            return jnp.clip(y, self._other(y), self._other(y))
        return jnp.where(y > self._other(y), x, self._other(x))

    def scalars(self, x):
        """Scalar code, with values that are used many times, that ends in a stack."""
        x = self._real(x)
        values = list(fit(x, [self.between(2, 6)], x.dtype))
        for i in range(self.between(2, 12)):
            change = self.choice([lax.neg, lax.cos if is_float(x) else lax.bitwise_not])
            values[i % len(values)] = self.choice(values) * self.choice(values) + change(self.choice(values))
        return jnp.stack(values)

    # Movement.

    def reshape(self, x):
        dims, left = [], x.size
        while left > 1 and len(dims) < 3 and self._chance(0.7):
            dims.append(self.choice([n for n in range(1, 18) if left % n == 0]))
            left //= dims[-1]
        return x.reshape(self.random.sample([*dims, left], len(dims) + 1))

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def move(self, x):
        x, axis = self._with_axis(x)
        n, start = self.between(1, 3), self.between(0, x.shape[axis] - 1)
        return self.choice(
            [
                lambda: jnp.flip(x, axis),
                lambda: jnp.roll(x, start, axis),
                lambda: jnp.roll(x, self._indices((), 9), axis),
                lambda: jnp.repeat(x, n, axis),
                lambda: jnp.tile(x, n),
                lambda: jnp.diff(x, axis=axis),
                lambda: jnp.tril(jnp.atleast_2d(x), n - 2),
                lambda: jnp.diagonal(jnp.atleast_2d(x), n - 2),
                lambda: lax.slice_in_dim(x, start, self.between(start, x.shape[axis]), n, axis),
            ]
        )()

    def join(self, x):
        x, axis = self._with_axis(x)
        parts = [x, *(self._other(x) for _ in range(self.between(1, 3)))]
        return self.choice([jnp.concatenate, jnp.stack])(self.random.sample(parts, len(parts)), axis)

    def pad(self, x):
        x, axis = self._with_axis(x)
        if self._chance(0.5):
            widths = [(self.between(0, 3), self.between(0, 2)) if d == axis else (0, 0) for d in range(x.ndim)]
            return jnp.pad(x, widths, self.choice(["constant", "edge", "reflect", "wrap"]))
        config = [(self.between(-1, 2), self.between(0, 2), self.choice([0, 0, 1, 2])) for _ in x.shape]
        return lax.pad(x, self._like((), x.dtype), config)

    def butterflies(self, x):
        levels, x = self.between(1, 6), self._real(x)
        x = fit(x, [max(x.size >> levels, 1), 1 << levels], x.dtype)
        for level in range(levels):
            low, high = jnp.unstack(x.reshape(len(x), -1, 2, 1 << level), axis=2)
            x = jnp.stack([low + high, low - high], 2).reshape(x.shape)
        return x

    # Indexing.

    def window(self, x):
        sizes = [self.between(min(n, 1), n) for n in x.shape]
        starts = [self._indices((), n) if self._chance(0.6) else np.int32(self.between(0, n)) for n in x.shape]
        if self._chance(0.5):
            return lax.dynamic_slice(x, starts, sizes)
        return lax.dynamic_update_slice(x, self._like(sizes, x.dtype), starts)

    def take(self, x):
        x, axis = self._with_axis(x)
        if self._chance(0.3):
            return jnp.take_along_axis(x, self._indices(x.shape, x.shape[axis]), axis)
        at = self._indices(self.choice([(), (self.choice(SIZES),), (2, 3)]), x.shape[axis])
        return jnp.take(x, at, axis, mode=self.choice(["clip", "fill", "wrap"]))

    def scatter(self, x):
        x, axis = self._with_axis(self._real(x))
        how, n = self.choice(["set", "add", "add", "max", "min"]), x.shape[axis]
        count = self.choice([(), (self.choice(SIZES),)])
        at = self._indices(count, n)
        if how == "set" and count:  # which of two colliding updates wins is not specified
            at = jnp.arange(count[0]) + self._indices((), n) % n
        updates = self._like([*x.shape[:axis], *count, *x.shape[axis + 1 :]], x.dtype)
        mode = "drop" if how == "set" else self.choice(["drop", "clip"])
        return getattr(x.at[(*[slice(None)] * axis, at)], how)(updates, mode=mode)

    # Reductions and orderings.

    def reduce(self, x):
        x, axis = self._with_axis(self._real(x))
        how = self.choice(_named(jnp, "sum sum sum max min mean var any all argmax argmin nansum nanmax prod"))
        if how is jnp.prod:
            x = lax.slice_in_dim(x, 0, min(x.shape[axis], 5), axis=axis)
        return how(x, axis=axis if how is jnp.prod else self.choice([axis, axis, None]), keepdims=self._chance(0.4))

    def normalise(self, x):
        x, axis = self._with_axis(self._float(x))
        return self.choice(_named(jax.nn, "softmax log_softmax logsumexp standardize"))(x, axis=axis)

    def running(self, x):
        x, axis = self._with_axis(self._real(x))
        if x.shape[axis] < 18 and self._chance(0.3):
            return lax.associative_scan(self.choice([jnp.add, jnp.maximum]), x, self._chance(0.3), axis)
        cheap_to_derive = [lax.cummax, lax.cummin] if x.shape[axis] < 18 or not self.is_differentiated else []
        return self.choice([lax.cumsum, *cheap_to_derive])(x, axis, self._chance(0.3))

    def pool(self, x):
        x, _ = self._with_axis(self._float(x))
        initial, op = self.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
        sizes, strides = [self.between(1, min(n, 3)) for n in x.shape], [self.between(1, 2) for _ in x.shape]
        return lax.reduce_window(x, initial, op, sizes, strides, self.choice(["SAME", "VALID"]))

    def order(self, x):
        x, axis = self._with_axis(self._real(x))
        if self._chance(0.3):
            return lax.top_k(x, self.between(1, min(x.shape[-1], 9)))
        if self._chance(0.2):
            return jnp.searchsorted(jnp.sort(x.ravel()), self._like([5], x.dtype))
        return self.choice([jnp.sort, jnp.argsort])(x, axis, descending=self._chance(0.3))

    def dot(self, x):
        x, axis = self._with_axis(x if jnp.iscomplexobj(x) else self._real(x))
        batch = [d for d in range(x.ndim) if d != axis and self._chance(0.25)]
        columns = [self.choice(SIZES + LARGE_SIZES[:5] * (x.size < 5000))] * self._chance(0.85)
        y = self._like([*(x.shape[d] for d in batch), x.shape[axis], *columns], x.dtype)
        return lax.dot_general(x, y, (([axis], [len(batch)]), (batch, range(len(batch)))))

    def convolve(self, x):
        x, rank, groups = self._float(x), self.between(1, 2), self.choice([1, 1, 2, 3])
        inputs, outputs = self.choice([1, 1, 2, 5]), self.choice([1, 2, 9])

        def each(*choices):
            return [self.choice(choices) for _ in range(rank)]

        x = fit(x, [self.between(1, 2), inputs * groups, *each(5, 6, 9, 17)], x.dtype)
        kernel = self._like([outputs * groups, inputs, *each(1, 2, 3)], x.dtype)
        padding = list(zip(each(0, 1, 2), each(0, 1)))
        return lax.conv_general_dilated(x, kernel, each(1, 1, 2), padding, each(1, 1, 2), each(1, 1, 2), None, groups)

    def fft(self, x):
        x, axis = self._with_axis(cast(x, jnp.float32))
        return self.choice([jnp.fft.fft, jnp.fft.rfft, jnp.fft.ifft])(x, self.choice(SIZES), axis)

    # Transformations.

    def grad(self, x):
        x, function = self._float(x), self._function(is_differentiated=True)
        function = jax.checkpoint(function) if self._chance(0.2) else function
        if self._chance(0.2):
            return jax.jvp(lambda x: cast(function(x), x.dtype), [x], [self._other(x)])

        def loss(x):
            y = cast(function(x), x.dtype)
            return (y * fit(x, y.shape, x.dtype)).sum()

        return jax.value_and_grad(loss)(x)

    def vmap(self, x):
        x, axis = self._with_axis(x)
        x = lax.slice_in_dim(x, 0, min(x.shape[axis], 65), axis=axis)
        return jax.vmap(self._function(), axis, self.choice([0, -1]))(self._other(x), x)

    def scan(self, x):
        trips, y = self.between(1, 5), self._any()
        xs = self._like([trips, *x.shape[1:]], x.dtype)
        body = self._function(x, y)
        return lax.scan(lambda x, row: body(row, x), x, xs, reverse=self._chance(0.3), unroll=self.choice([1, 1, 2]))

    def loop(self, x):
        y, limit = self._any(), self._indices((), 3)
        body = self._function(x, y)
        if self.is_differentiated or self._chance(0.3):
            return lax.fori_loop(0, self.between(0, 4), lambda i, state: body(i, *state[::-1]), (x, y))

        def goes_on(state):
            return (state[0] < 4) & ((state[0] < limit) | (fit(state[1], (), jnp.float32) > 0))

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, *body(s[0], s[2], s[1])), (np.int32(0), x, y))[1:]

    def cond(self, x):
        branches = [self._function(x) if i == 0 or self._chance(0.7) else lambda x: (x,) for i in range(3)]
        if self._chance(0.3):
            return lax.switch(self._indices((), 2), branches, x)
        return lax.cond(self._like((), jnp.float32) > 0, *branches[:2], x)


TRANSFORMS = _named(Block, "grad grad vmap vmap scan loop cond")
STEPS = [
    *_named(Block, "unary binary") * 6,
    *_named(Block, "convert where reshape transpose move move join pad window take scatter reduce reduce dot") * 2,
    *_named(Block, "scalars butterflies normalise running pool order convolve fft"),
]


def random_shape(choices, is_large):
    dims = []
    for _ in range(choices.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])):
        sizes = LARGE_SIZES if is_large and choices.random() < 0.7 else SIZES if choices.random() < 0.99 else [0]
        dims.append(choices.choice([n for n in sizes if n * math.prod(dims) <= MOST_ELEMENTS // 2] or [1]))
    return choices.sample(dims, len(dims))


def random_function(choices):
    """A function, which must be traced with 64-bit types on, and its arguments."""
    flavour, is_large = choices.choice(["whole", "ordinary", "special", "special"]), choices.random() < 0.15
    shapes = [random_shape(choices, is_large) for _ in range(2)]
    rng, seed = np.random.default_rng(choices.getrandbits(32)), choices.getrandbits(32)
    count = choices.randint(1, 3)
    arguments = [data(rng, choices.choice(shapes), choices.choice(DTYPES), flavour) for _ in range(count)]

    def main(*arguments):
        block = Block(seed, arguments, flavour)
        block.run(block.between(2, 7))
        shown = block.choice([0.1, 0.4, 1])  # a value that is returned fuses less, but no later step can hide it
        return [x for x in block.values[count:-1] if block.random.random() < shown] + block.values[-1:]

    return main, arguments
