"""One program that holds every collective, and what NumPy says that each of `n` replicas gets from it."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlow.ir import DType

REDUCERS = {
    "add": ("add(a, b)", np.add),
    "mul": ("multiply(a, b)", np.multiply),
    "max": ("maximum(a, b)", np.maximum),
    "xor": ("xor(a, b)", np.bitwise_xor),
    "or": ("or(a, b)", np.logical_or),
    "last": ("select(differ, b, a)", lambda a, b: b),  # it does not commute
    "odd": ("add(add(a, b), multiply(a, b))", lambda a, b: a + b + a * b),
}


class Case(NamedTuple):
    text: str  # instructions that make `y` of `x`
    inputs: list  # each replica's x
    results: list  # each replica's y


def spelled(x):
    return f"{DType.of(x.dtype)}[{','.join(map(str, x.shape))}]"


def listed(groups):
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def reducer(name, dtype):
    scalar = f"{DType.of(np.dtype(dtype))}[]"
    inputs = f"a = {scalar} parameter(0)  b = {scalar} parameter(1)  differ = compare(b, a), direction=NE"
    return f"to_apply={{ {inputs}  ROOT c = {REDUCERS[name][0]} }}"


def cases(n):
    rng, everyone = np.random.default_rng(n), [list(range(n))]
    halves = [list(range(first, n, 2))[::-1] for first in (0, 1)]
    found = {}

    def draw(dims, dtype=np.float32):
        parts = rng.integers(-3, 4, (2, n, *dims))
        values = (
            parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0] > 1 if dtype is bool else parts[0]
        )
        return [np.asarray(x) for x in values.astype(dtype)]

    def add(name, text, xs, result, groups=everyone):
        """`result` takes a group's arrays and a place in it."""
        ys = {r: result([xs[m] for m in group], i) for group in groups for i, r in enumerate(group)}
        ys = [np.asarray(ys.get(r, np.zeros_like(xs[0])), xs[0].dtype) for r in range(n)]
        found[name] = Case(text.replace("$Y", spelled(ys[0])).replace("$G", f"replica_groups={listed(groups)}"), xs, ys)

    def all_reduce(label, name, xs, groups=everyone, written="$G"):
        text = f"y = $Y all-reduce(x), {written}, {reducer(name, xs[0].dtype)}"
        add(f"all-reduce {label}", text, xs, lambda all_, _: functools.reduce(REDUCERS[name][1], all_), groups)

    with_nan = draw([5])
    with_nan[0][1] = with_nan[-1][3] = np.nan
    all_reduce("sum", "add", draw([2, 3]), written="replica_groups={}")
    all_reduce("scalar", "add", draw([]))
    all_reduce("empty", "mul", draw([0, 2]))
    all_reduce("large", "add", draw([20001]))
    all_reduce("large, odd reducer", "odd", draw([20001], np.int32))
    all_reduce("NaN", "max", with_nan)
    all_reduce("wrapping", "mul", [x * 12345679 for x in draw([4], np.int32)])
    all_reduce("bits", "xor", draw([4], np.uint64))
    all_reduce("pred", "or", draw([9], bool))
    all_reduce("bf16", "add", draw([7], ml_dtypes.bfloat16))
    all_reduce("complex", "mul", draw([3], np.complex64))
    all_reduce("in order", "last", draw([6], np.int8), [everyone[0][::-1]])
    all_reduce("halves", "add", draw([3]), halves, "channel_id=1, use_global_device_ids=true, $G")
    all_reduce("uneven", "odd", draw([3], np.int16), [[0], list(range(1, n))])
    all_reduce("uneven sum", "add", draw([3], np.float64), [[0], list(range(1, n))])
    all_reduce("alone", "add", draw([3]), [[r] for r in range(n)])
    if n % 2 == 0:
        iota = f"replica_groups=[2,{n // 2}]<=[{n // 2},2]T(1,0)"
        all_reduce("iota", "last", draw([3]), [group[::-1] for group in halves], iota)
    pair = f"s = slice(x), slice={{[0:1]}}  p = all-reduce(x, negate(x), s), {reducer('add', np.int64)}"
    parts = "  ".join(f"p{i} = get-tuple-element(p), index={i}" for i in range(3))
    text = f"{pair}  {parts}  y = concatenate(p0, p1, p2), dimensions={{0}}"
    add("variadic", text, draw([3], np.int64), lambda xs, _: np.concatenate([sum(xs), -sum(xs), sum(xs)[:1]]))
    text = f"s = $Y all-reduce-start(x), {reducer('add', np.float32)}  y = $Y all-reduce-done(s)"
    add("start and done", text, draw([4]), lambda xs, _: sum(xs))

    text = "s = (f32[4], $Y) all-gather-start(x), dimensions={0}  y = $Y all-gather-done(s)"
    add("all-gather's start and done", text, draw([4]), lambda xs, _: np.concatenate(xs))

    even = halves if n % 2 == 0 and n > 2 else everyone
    for axis, groups, dtype in (0, everyone, np.float32), (1, even, np.complex64):
        count, along = len(groups[0]), f"$G, dimensions={{{axis}}}"
        xs = draw([2 * count, 3 * count], dtype)

        def piece(x, i, count=count, axis=axis):
            return np.split(x, count, axis)[i]

        joined = functools.partial(np.concatenate, axis=axis)
        add(f"all-gather {axis}", f"y = $Y all-gather(x), {along}", xs, lambda xs, _, f=joined: f(xs), groups)
        text = f"y = $Y reduce-scatter(x), {along}, {reducer('add', dtype)}"
        add(f"reduce-scatter {axis}", text, xs, lambda xs, i, piece=piece: piece(sum(xs), i), groups)
        text = f"y = $Y all-to-all(x), {along}"
        add(f"all-to-all {axis}", text, xs, lambda xs, i, f=joined, piece=piece: f([piece(x, i) for x in xs]), groups)
    rows = "  ".join(f"r{i} = slice(x), slice={{[{i}:{i + 1}], [0:2]}}" for i in range(n))
    exchanged = f"t = ({', '.join(['f16[1,2]'] * n)}) all-to-all({', '.join(f'r{i}' for i in range(n))})"
    parts = "  ".join(f"t{i} = get-tuple-element(t), index={i}" for i in range(n))
    text = f"{rows}  {exchanged}  {parts}  y = concatenate({', '.join(f't{i}' for i in range(n))}), dimensions={{0}}"
    add("all-to-all of a tuple", text, draw([n, 2], np.float16), lambda xs, i: np.stack([x[i] for x in xs]))

    for name, pairs in {
        "ring": [(r, (r + 1) % n) for r in range(n)],
        "chain": [(r + 1, r) for r in range(n - 1)],
        "to itself": [(1, 1)],
        "nobody": [],
    }.items():
        xs, sources = draw([5], np.int8), {target: source for source, target in pairs}
        text = f"y = collective-permute(x), source_target_pairs={listed(pairs)}"
        add(f"permute {name}", text, xs, lambda xs, i, sources=sources: xs[sources[i]] if i in sources else 0 * xs[0])
    for name, groups in ("halves", halves), ("some", [[n - 1, 0]]):
        add(f"broadcast {name}", "y = collective-broadcast(x), $G", draw([4]), lambda xs, _: xs[0], groups)
    text = "y = add(add(x, u32[] replica-id()), u32[] partition-id())"
    add("numbers", text, draw([], np.uint32), lambda xs, i: (int(xs[i]) + i) % 2**32)

    state = "s = (s32[], f32[3]) parameter(0)  i = get-tuple-element(s), index=0"
    condition = f"{{ {state}  ROOT c = compare(i, s32[] constant(3)), direction=LT }}"
    body = f"{{ {state}  v = get-tuple-element(s), index=1  w = all-reduce(v), {reducer('add', np.float32)}"
    body += "  ROOT t = tuple(add(i, s32[] constant(1)), w) }"
    text = f"w = while(tuple(s32[] constant(0), x)), condition={condition}, body={body}"
    add("loop", f"{text}  y = get-tuple-element(w), index=1", draw([3]), lambda xs, _: sum(xs) * n * n)
    return found


def program(chosen):
    """It has a parameter and a result for each case."""
    lines = [
        f"case{i} {{ x = {spelled(c.inputs[0])} parameter(0)  {c.text}  ROOT z = copy(y) }}"
        for i, c in enumerate(chosen.values())
    ]
    lines.append("ENTRY main {")
    for i, case in enumerate(chosen.values()):
        lines += [f"x{i} = {spelled(case.inputs[0])} parameter({i})", f"y{i} = call(x{i}), to_apply=case{i}"]
    return "\n".join([*lines, f"ROOT all = tuple({', '.join(f'y{i}' for i in range(len(chosen)))})", "}"])


def arguments(chosen, replica):
    return [case.inputs[replica] for case in chosen.values()]


def check(chosen, replica, results):
    for (name, case), result in zip(chosen.items(), results, strict=True):
        np.testing.assert_array_equal(np.asarray(result), case.results[replica], f"{name} on {replica}", strict=True)
