"""Random loops whose trips change a few rows of a large buffer, and what a plan's trips cost.

    PYTHONPATH=tests python -m support.sparse_loops FIRST_SEED COUNT [DEVICE]

A seed gives the same program at any size. It multiplies only by powers of two and sums no arrays, so every device must
give the interpreter's very bits.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.leeway import differs
from support.pipeline import cpu_code

import hlow
from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.buffers.thunks import Copy, Fill, For, Launch, While, sequences_in, walk
from hlow.ir import Op

WIDTH, TRIPS, MEMBERS, INDICES = 4, 10, 3, 6
SWEEPS = ("sweep", "has_negative_zeros")


class Steps:
    """Makes steps: functions from the buffer, a row, the trip's indices and a table to the new buffer and row."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.is_differentiated = self.rng.random() < 0.5
        self.loops, self.adds_zeros, self.chooses_a_loop = 0, False, False
        self.is_mapped = self.writes_a_slice_back = self.has_inner_while = False

    @property
    def is_beyond_the_limits(self):
        """Those that docs/architecture.md gives. The results must be right all the same."""
        is_plain = not (self.is_differentiated or self.is_mapped or self.adds_zeros)
        if self.has_inner_while or (self.writes_a_slice_back and not is_plain):
            return True
        return self.loops and (self.adds_zeros or (self.is_differentiated and self.chooses_a_loop))

    def index(self):
        k = self.rng.randrange(INDICES)
        return lambda ids: ids[k]

    def predicate(self):
        i, bit = self.index(), self.rng.choice([1, 2, 4])
        return lambda ids: i(ids) & bit == 0

    def write(self):
        i, j, how = self.index(), self.index(), self.rng.choice(["set", "add", "max", "multiply", "subtract"])

        def change(at, row):
            if how == "multiply":
                return at.multiply(-2.0, unique_indices=True)
            return at.set(jnp.maximum(at.get(), row)) if how == "max" else getattr(at, how)(row)

        def two(row):
            return jnp.stack([row, -row])

        def plus(b, mostly_zeros):
            self.adds_zeros = True
            return b + mostly_zeros

        def half(ids):
            return j(ids) % 3  # the last is out of bounds

        def through_a_slice(b, v, ids):
            self.writes_a_slice_back = True
            halves = b.reshape(2, -1, WIDTH)
            return halves.at[half(ids)].set(change(halves[half(ids)].at[i(ids)], v)).reshape(b.shape)

        def scaled(b, v, ids):
            rate = jnp.array([0.5, -2.0, 0.0, -0.0, 1.0, 4.0, -1.0] * 9 + [np.inf])[(i(ids) + 9 * j(ids)) % 64]
            return plus(b, rate * jnp.zeros_like(b).at[i(ids)].set(v))

        with_dense_residuals = [
            lambda b, v, ids: b.at[ids[2:4]].min(two(v)),
            lambda b, v, ids: jnp.where((jnp.arange(len(b)) == i(ids))[:, None], v, b),
        ]
        return self.rng.choice(
            [
                lambda b, v, ids: change(b.at[i(ids)], v),
                lambda b, v, ids: change(b.at[i(ids), j(ids) % WIDTH], v[0]),
                lambda b, v, ids: change(b.T.at[:, i(ids)], v).T,
                lambda b, v, ids: change(b.ravel().at[i(ids)], v[1]).reshape(b.shape),
                lambda b, v, ids: change(b.T.ravel().at[i(ids)], v[1]).reshape(b.T.shape).T,
                lambda b, v, ids: change(b.reshape(-1, 2).at[i(ids)], v[:2]).reshape(b.shape),
                lambda b, v, ids: lax.dynamic_update_slice(b, two(v), (i(ids), 0)),
                lambda b, v, ids: lax.dynamic_update_slice(b, two(v)[:, 1:], (i(ids), j(ids))),
                lambda b, v, ids: b.at[ids[1:3]].add(two(v)),
                lambda b, v, ids: plus(b, jnp.zeros_like(b).at[ids[:2]].add(two(v))),
                lambda b, v, ids: b - 2 * jnp.zeros_like(b).at[i(ids)].set(v),
                lambda b, v, ids: plus(b, jnp.pad(two(jnp.where(i(ids) > 2, v, -v)), ((3, len(b) - 5), (0, 0)))),
                scaled,
                through_a_slice,
                *([] if self.is_differentiated else with_dense_residuals),
            ]
        )

    def read(self):
        i = self.index()
        return self.rng.choice(
            [
                lambda b, ids: b[i(ids)],
                lambda b, ids: b.T[:, i(ids)],
                lambda b, ids: b[4],
                lambda b, ids: b[ids[:2]][1],
                lambda b, ids: lax.dynamic_slice(b.ravel(), (i(ids),), (WIDTH,)),
            ]
        )

    def step(self, depth):
        kinds = ["write", "write", "read", "look up"]
        kinds += ["chain", "chain", "where", "either", "cond", "switch", "loop", "old", "pick"] * 2 if depth else []
        kinds += ["while"] * 3 if depth and not self.is_differentiated else []
        kind = self.rng.choice(kinds)
        write, read, p, i = self.write(), self.read(), self.predicate(), self.index()
        if kind in ("write", "read", "look up"):
            return {
                "write": lambda b, v, ids, table: (write(b, v, ids), v),
                "read": lambda b, v, ids, table: (b, v * 0.5 + read(b, ids)),
                "look up": lambda b, v, ids, table: (b, v * 0.5 + read(table, ids)),
            }[kind]
        loops = self.loops
        f, g = self.step(depth - 1), self.step(depth - 1)
        self.chooses_a_loop |= self.loops > loops and kind not in ("chain", "loop")
        self.loops += kind == "loop"
        self.has_inner_while |= kind == "while"

        def keep(b, v, *_):
            return b, v

        def where(p, new, old):
            return jnp.where(p, new[0], old[0]), jnp.where(p, new[1], old[1])

        def old_after_new(b, v, ids, table):
            new, v = f(b, v, ids, table)
            return new, v + read(b, ids + (read(new, ids)[0] > 0))

        def loop(b, v, ids, table):
            return lax.scan(lambda s, k: (f(*s, ids + k, table), None), (b, v), jnp.arange(3))[0]

        def uncounted(b, v, ids, table):
            def goes_on(s):
                return s[0] < i(ids) % 3 + (read(s[1], ids)[0] > 0)

            return lax.while_loop(goes_on, lambda s: (s[0] + 1, *f(*s[1:], ids + s[0], table)), (0, b, v))[1:]

        return {
            "chain": lambda b, v, *rest: g(*f(b, v, *rest), *rest),
            "where": lambda *xs: where(p(xs[2]), f(*xs), xs),
            "either": lambda *xs: where(p(xs[2]), f(*xs), g(*xs)),
            "cond": lambda *xs: lax.cond(p(xs[2]), f, keep, *xs),
            "switch": lambda *xs: lax.switch(i(xs[2]) % 3, [f, keep, g], *xs),
            "pick": lambda *xs: (lambda new: lax.cond(p(xs[2]), lambda: new, lambda: xs[:2]))(f(*xs)),
            "loop": loop,
            "while": uncounted,
            "old": old_after_new,
        }[kind]

    def program(self):
        """A function of the buffer, a row, every trip's indices and a table."""
        is_while, self.is_mapped = not self.is_differentiated and self.rng.random() < 0.4, self.rng.random() < 0.35
        starts_at_zero, step, write = self.rng.random() < 0.5, self.step(2), self.write()

        def body(state, ids, table):
            b, v = step(*state, ids, table)
            return write(b, v, ids), v

        def run(b, v, table, ids):
            state = jnp.zeros_like(b) if starts_at_zero and not self.is_differentiated else b, v
            if not is_while:
                return lax.scan(lambda state, ids: (body(state, ids, table), None), state, ids)[0]
            stop = TRIPS - ids[0, 0] % 4
            return lax.while_loop(
                lambda s: s[0] < stop, lambda s: (s[0] + 1, body(s[1], ids[s[0]], table)), (0, state)
            )[1]

        def gradient(b, v, table, ids):
            back = jax.vjp(lambda *xs: run(*xs, ids), b, v, table)[1]
            return back((jnp.ones_like(b) if starts_at_zero else table, v))

        function = gradient if self.is_differentiated else run
        return (jax.vmap(function), (MEMBERS,)) if self.is_mapped else (function, ())


def case_of(seed, rows):
    """A module, its arguments and its steps. The arguments are rich in -0, and in colliding and wild indices."""
    steps = Steps(seed)
    function, batch = steps.program()
    rng = np.random.default_rng(seed)

    def floats(*dims):
        values = rng.standard_normal((*batch, *dims)).astype(np.float32)
        return np.where(rng.random(values.shape) < 0.4, np.copysign(np.float32(0), values), values)

    ids = rng.choice([0, 1, 2, 3, 4, 5, 6, -1, rows - 1, rows, 9 * rows], (*batch, TRIPS, INDICES)).astype(np.int32)
    arguments = floats(rows, WIDTH), floats(WIDTH), floats(rows, WIDTH), ids
    return hlow.lower(function, *arguments), arguments, steps


def has_the_interpreters_bits(module, arguments, device="cpu"):
    wanted, got = (hlow.compile(module, device=each)(*arguments) for each in ("interpreter", device))
    return not any(differs(np.asarray(x), y).any() for x, y in zip(got, wanted, strict=True))


def largest_step_of_a_trip(code):
    """In bytes. The sweeps that a flag guards are left out, since they do not run on every trip."""
    sweeps = {node for each in code.fused.call_graph() if each.name in SWEEPS for node in each.nodes}

    def size(thunk):
        if isinstance(thunk, Copy | Fill):
            return thunk.destination.nbytes
        if not isinstance(thunk, Launch) or thunk.node in sweeps:
            return 0
        fusion = thunk.node.attrs["calls"]
        if (hero := hero_of(fusion)) and hero.op in (Op.SCATTER, Op.DYNAMIC_UPDATE_SLICE):
            return hero.operands[1 if hero.op is Op.DYNAMIC_UPDATE_SLICE else -1].shape.nbytes
        reduction = long_reduction_of(fusion)
        return max(x.shape.nbytes for x in (*fusion.results, *(reduction.operands if reduction else ())))

    # A loop over an ensemble's tiles takes each member's arrays in and out once.
    loops = [x for x in walk(code.plan.thunks) if isinstance(x, While) or (isinstance(x, For) and not x.independent)]
    return max((size(x) for loop in loops for each in sequences_in(loop) for x in walk(each)), default=0)


def failure_of(seed, device="cpu", rows=2048):
    module, arguments, steps = case_of(seed, rows)
    if not has_the_interpreters_bits(module, arguments, device):
        return "the results differ"
    if not steps.is_beyond_the_limits and largest_step_of_a_trip(cpu_code(module)) >= rows:
        return "a trip's work grows with the buffer"
    return None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        if failure := failure_of(seed, *sys.argv[3:]):
            print(f"seed {seed}: {failure}", flush=True)
