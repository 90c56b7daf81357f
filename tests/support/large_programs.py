"""Programs that grow in one direction each. All are on integers, so every device must give the same results."""

import functools

import numpy as np

import hlow

SIDE = 6
SQUARE = (SIDE, SIDE)


def _chain(step, count, side=SIDE):
    """`step(b, x, i, n)` applied `count` times to a square; `i` is a scalar argument."""
    b = hlow.Builder()
    x, i = b.parameter("s32", (side, side)), b.parameter("s32")
    for n in range(count):
        x = step(b, x, i, n)
    return b.build(x)


def _arithmetic(b, x, i, n):
    return (x * 3 + i) ^ (n % 5)


def _update(b, x, i, n):
    return b.dynamic_update_slice(x, b.dynamic_slice(x, n % SIDE, i, dynamic_slice_sizes=(1, 2)) + 1, i, n % 4)


def _shuffle(b, x, i, n):
    oblong = b.reshape(x, dims=(x.dims[0] * 2 // 3, x.dims[0] * 3 // 2))
    return b.reshape(b.transpose(oblong, dimensions=(1, 0)), dims=x.dims)


def _centre(b, x, i, n):
    return x - b.broadcast(b.reduce(x, 0, dimensions=[n % 2], to_apply=b.add), dims=x.dims, dimensions=[0])


def _counted(b, count, state, body):
    """`body` takes the arrays of `state`, and gives their next values."""

    def trip(s):
        return (b.get_tuple_element(s, index=0) + 1, *body(*_elements(b, s)[1:]))

    first = b.tuple(b.constant(0, "s32"), *state)
    return _elements(b, b.while_(first, condition=lambda s: b.get_tuple_element(s, index=0) < count, body=trip))[1:]


def _elements(b, values):
    return [b.get_tuple_element(values, index=n) for n in range(len(values.type.elements))]


def _loop(b, x, i, n):
    return _counted(b, 9, [x], lambda y: [b.transpose(y, dimensions=(1, 0)) * 3 + 1])[0]


def _branch(b, x, i, n):
    return b.conditional(i > n % 3, x, x, branch_computations=[lambda y: y * 3, lambda y: y + 1])


def _shifted(b, x, by):
    rows = b.slice(x, slice=[(max(by, 0), x.dims[0] + min(by, 0)), (0, x.dims[1])])
    return b.pad(rows, 1, padding=[(max(-by, 0), max(by, 0)), (0, 0)])


def _rolled(b, x, by):
    parts = [b.slice(x, slice=[(0, x.dims[0]), columns]) for columns in ((by, x.dims[1]), (0, by))]
    return b.concatenate(*parts, dimensions=[1])


def _flipped(b, x):
    return b.transpose(x, dimensions=(1, 0)) * 3 + b.reverse(x, dimensions=[0])


def elementwise(size):
    return _chain(_arithmetic, size // 3)


def updates(size):
    return _chain(_update, size // 3)


def reshapes(size):
    b = hlow.Builder()
    x = b.parameter("s32", SQUARE)
    for n in range(size // 2):
        x = b.reshape(x, dims=(4, 9) if n % 2 else SQUARE) + 1
    return b.build(x)


def shuffles(size):
    return _chain(_shuffle, size // 3)


def reductions(size):
    return _chain(_centre, size // 3)


def loops(size):
    return _chain(_loop, size // 14)


def branches(size):
    return _chain(_branch, size // 8)


def mixed(size):
    steps = (_arithmetic, _update, _shuffle, _centre, _loop, _branch)
    return _chain(lambda b, x, i, n: steps[n % len(steps)](b, x, i, n // len(steps)), size // 6)


def diamonds(size):
    return _chain(lambda b, x, i, n: (x * 3) ^ (x + i), size // 3)


def transposed_diamonds(size):
    return _chain(lambda b, x, i, n: _flipped(b, x), size // 4)


def shifted_diamonds(size):
    return _chain(lambda b, x, i, n: _shifted(b, x, 1) + _shifted(b, x, -1) * 2, size // 6)


def rolled_diamonds(size):
    return _chain(lambda b, x, i, n: _rolled(b, x, 1) + _rolled(b, x, 2) * 2, size // 8)


def shuffled_diamonds(size):
    return _chain(lambda b, x, i, n: _shuffle(b, x, i, n) * 2 + x, size // 5)


def concatenated_diamonds(size):
    """Nothing but movement, which costs a kernel nothing to repeat."""

    def step(b, x, i, n):
        top = b.slice(b.transpose(x, dimensions=(1, 0)), slice=[(1, 4), (0, SIDE)])
        return b.concatenate(top, b.slice(_shuffle(b, x, i, n), slice=[(2, 5), (0, SIDE)]), dimensions=[0])

    return _chain(step, size // 7)


def large_diamonds(size):
    """Of every kind, on arrays that are dear to store."""

    def step(b, x, i, n):
        x = _flipped(b, _shifted(b, x, 1) + _shifted(b, x, -1))
        return _centre(b, _rolled(b, x, 1) + _shuffle(b, x, i, n), i, n)

    return _chain(step, size // 19, side=192)


def kept_updates(size):
    """Each array along a chain of updates is a result."""
    b = hlow.Builder()
    xs, i = [b.parameter("s32", SQUARE)], b.parameter("s32")
    for n in range(size // 3):
        xs.append(_update(b, xs[-1], i, n))
    return b.build(*xs)


def tape(size):
    """Every other array along a chain is kept for the way back, as a gradient's are, which leaves holes in scratch."""
    b = hlow.Builder()
    xs, i = [b.parameter("s32", SQUARE)], b.parameter("s32")
    for n in range(size // 10):
        xs.append(_branch(b, xs[-1], i, n))
    return b.build(functools.reduce(lambda y, x: _branch(b, y, i, 0) + x, xs[::-2]))


def growing_list(size):
    b = hlow.Builder()
    xs = b.parameter("s32", (1,))
    for n in range(size // 3):
        xs = b.concatenate(xs, b.slice(xs, slice=[(n // 2, n // 2 + 1)]) + 1, dimensions=[0])
    return b.build(xs)


def products(size):
    def step(b, x, i, n):
        x = b.dot(x, x, lhs_contracting_dims=[1], rhs_contracting_dims=[n % 2])
        return _centre(b, x + i, i, n) | 1

    return _chain(step, size // 6, side=48)


def checkpoints(size):
    def step(b, x, i, n):
        return x * 3 + b.get_tuple_element(b.opt_barrier((x, i)), index=0)

    return _chain(step, size // 5, side=64)


def _arrays(b, count):
    return [b.parameter("s32", (3,)) for _ in range(count)]


def parameters(size):
    """As many results."""
    b = hlow.Builder()
    xs = _arrays(b, size)
    return b.build(*[x * 3 + y for x, y in zip(xs, xs[1:] + xs[:1])])


def sum_of_parameters(size):
    b = hlow.Builder()
    first, *others = _arrays(b, size)
    return b.build(sum(others, first))


def fan_out(size):
    """Every result reads the same array, and is alive to the end."""
    b = hlow.Builder()
    x = b.sort(b.parameter("s32", (80,)), dimensions=[0], to_apply=lambda u, v: u < v)
    return b.build(*[b.slice(x, slice=[(n % 7, 70)]) + n for n in range(size)])


def concatenation(size):
    b = hlow.Builder()
    return b.build(b.concatenate(*[x + 1 for x in _arrays(b, size)], dimensions=[0]))


def loop_state(size):
    """A third of the state is updated, a third moves along, and a third stays."""
    b = hlow.Builder()

    def body(*xs):
        return [(x + xs[n - 1], xs[n - 3], x)[n % 3] for n, x in enumerate(xs)]

    return b.build(*_counted(b, 9, _arrays(b, size), body))


def many_branches(size):
    b = hlow.Builder()
    x, i = b.parameter("s32", SQUARE), b.parameter("s32")
    arms = [lambda y, n=n: y + n % 5 for n in range(size)]
    return b.build(b.conditional(i, *[x] * size, branch_computations=arms))


def branches_with_own_arrays(size):
    b = hlow.Builder()
    i, arms = b.parameter("s32"), [lambda y, n=n: y + n % 5 for n in range(size)]
    return b.build(b.conditional(i * (size // 4), *_arrays(b, size), branch_computations=arms))


def in_stablehlo(size):
    """A parameter, a function, a call and a result for each step."""
    array, steps = "tensor<3xi32>", range(size // 2)
    functions = "".join(
        f"func.func private @f{n}(%x: {array}, %y: {array}) -> {array} {{\n"
        f"%z = stablehlo.add %x, %y : {array}\nreturn %z : {array} }}\n"
        for n in steps
    )
    calls = "".join(f"%v{n + 1} = call @f{n}(%v{n}, %p{n}) : ({array}, {array}) -> {array}\n" for n in steps)
    inputs, types = "".join(f", %p{n}: {array}" for n in steps), ", ".join(array for _ in steps)
    results = ", ".join(f"%v{n + 1}" for n in steps)
    main = f"func.func @main(%v0: {array}{inputs}) -> ({types}) {{\n{calls}return {results} : {types} }}\n"
    return hlow.parse(main + functions)


def nested_loops(depth):
    """Each runs while its state's first element is low, which the innermost soon ends."""
    b = hlow.Builder()

    def is_low(x):
        return b.reshape(b.slice(x, slice=[(0, 1), (0, 1)]), dims=()) < 50

    def nest(x, levels):
        return b.while_(x, condition=is_low, body=lambda y: nest(y, levels - 1) + 1) if levels else x + 7

    return b.build(nest(b.parameter("s32", SQUARE), depth))


def nested_branches(depth):
    b = hlow.Builder()

    def nest(x, levels):
        if not levels:
            return x
        is_low = b.reshape(b.slice(x, slice=[(0, 1), (0, 1)]), dims=()) < 1000
        return b.conditional(is_low, x, x, branch_computations=[lambda y: nest(y + 1, levels - 1), lambda y: y])

    return b.build(nest(b.parameter("s32", SQUARE), depth))


def nested_kernel(depth):
    """Emitting one kernel takes many frames too: here a deep one, in the innermost loop."""
    b = hlow.Builder()

    def nest(x, levels):
        if not levels:
            for n in range(60):
                x = b.concatenate(x, b.slice(x, slice=[(n // 2, n // 2 + 1)]) + 1, dimensions=[0])
            return b.slice(b.reverse(x, dimensions=[0]), slice=[(0, 62, 61)])
        return b.while_(x, condition=is_low, body=lambda y: nest(y, levels - 1) + 1)

    def is_low(x):
        return b.reshape(b.slice(x, slice=[(0, 1)]), dims=()) < 5

    return b.build(nest(b.parameter("s32", (2,)), depth))


def nested_calls(depth):
    b = hlow.Builder()

    def nest(x, levels):
        return b.call(x, to_apply=lambda y: nest(y, levels - 1) + 1) if levels else x

    return b.build(nest(b.parameter("s32", SQUARE), depth))


def nested_reducers(depth):
    """A reducer that holds a loop, that holds a loop, and so on."""
    b = hlow.Builder()

    def nest(x, levels):
        return b.while_(x, condition=lambda y: y < 0, body=lambda y: nest(y, levels - 1)) if levels else x + 7

    x = b.parameter("s32", SQUARE)
    return b.build(b.reduce(x, 0, dimensions=[1], to_apply=lambda u, v: b.maximum(u, nest(v, depth - 1))))


def nested_tuples(depth):
    b = hlow.Builder()
    x = b.parameter("s32", SQUARE)
    result = x
    for n in range(depth):
        result = b.tuple(result, x + n)
    return b.build(result)


LONG = (
    elementwise,
    updates,
    reshapes,
    shuffles,
    reductions,
    loops,
    branches,
    mixed,
    tape,
    growing_list,
    products,
    checkpoints,
)
DIAMONDS = (
    diamonds,
    transposed_diamonds,
    shifted_diamonds,
    rolled_diamonds,
    shuffled_diamonds,
    concatenated_diamonds,
    large_diamonds,
)
WIDE = (
    parameters,
    sum_of_parameters,
    fan_out,
    kept_updates,
    concatenation,
    loop_state,
    many_branches,
    branches_with_own_arrays,
    in_stablehlo,
)
NESTED = (nested_loops, nested_branches, nested_kernel, nested_calls, nested_reducers, nested_tuples)


def arguments_for(module):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 4, shape.dims, np.int32) for shape in module.entry.parameter_shapes]
