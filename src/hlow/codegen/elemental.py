"""The elemental emitter: an instruction is a function from an index to the element there. In XLA: ElementalIrEmitter.

Fusion is then composition, as in XLA's FusedIrEmitter. Values are memoised by instruction and index, and each is
hoisted to the outermost loop that knows its index. One definition of each op serves scalars, CPU vectors and GPU
threads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from hlow.analysis.reducers import is_elementwise
from hlow.codegen import nested, reductions
from hlow.codegen.arrays import Buffer
from hlow.codegen.convert import convert
from hlow.codegen.elementwise import emit_elementwise
from hlow.codegen.indices import as_index, holds, lanes_of, value_of
from hlow.codegen.integers import unsigned
from hlow.codegen.protocol import Source
from hlow.errors import UnsupportedError
from hlow.indexing import Index, MultiIndex, maps
from hlow.ir import Computation, Node, Op
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class Elemental:
    def __init__(self, k: Kernel, sources: Mapping[Node, Source]) -> None:
        self.k = k
        self.sources = dict(sources)
        self.known: defaultdict[MultiIndex, dict[Node, Sequence[Value]]] = defaultdict(dict)
        self.lookups: dict[tuple[str, int], Index] = {}

    def __call__(self, node: Node, at: MultiIndex) -> Value:
        """The element of an array at an index."""
        return self.all(node, at)[0]

    def assume(self, node: Node, *values: Value) -> None:
        """From now on these are an instruction's elements, at any index: how a hero meets its epilogue."""
        self.sources[node] = lambda _: values

    def all(self, node: Node, at: MultiIndex) -> Sequence[Value]:
        """The element of each array that an instruction makes."""
        known = self.known[at]
        pending = [node]  # a chain of elementwise ops can be too long to recurse on
        while pending:
            top = pending[-1]
            if _is_at_hand(known.get(top)):
                pass
            elif not top.op.elementwise or top in self.sources:
                known[top] = self._compute(top, at)
            elif missing := [x for x in top.operands if not _is_at_hand(known.get(x))]:
                pending += reversed(missing)
                continue
            else:
                known[top] = (emit_elementwise(self.k, top, [known[x][0] for x in top.operands]),)
            pending.pop()
        return known[node]

    def _compute(self, node: Node, at: MultiIndex) -> Sequence[Value]:
        k = self.k
        if (source := self.sources.get(node)) is not None:
            return (source[at],) if isinstance(source, Buffer) else source(at)
        if node.op in maps.MOVES:
            return self.all(node.operands[0], maps.moved(node, at, self.lookup))
        if node.op in maps.CHOICES:
            return (self._chosen(maps.choices(node, at, self.lookup)),)
        if node.op in maps.REDUCTIONS:
            return reductions.emit_reduction(self, node, at)
        match node.op:
            case Op.CONSTANT if node.shape.size == 1:
                return (k.constant(node.attrs["value"].reshape(())[()], node.dtype),)
            case Op.CONSTANT:
                return (Buffer(Pointer.table(k, node.attrs["value"].tobytes()), node.shape)[at],)
            case Op.IOTA:
                return (convert(value_of(k, at[node.attrs["iota_dimension"]]), node.dtype),)
            case Op.GET_TUPLE_ELEMENT:
                return (self.all(node.operands[0], at)[node.attrs["index"]],)
            case Op.LOOP | Op.SWITCH:
                return nested.emit_control_flow(self, node)
        raise UnsupportedError(f"{node.op} cannot be compiled inside a reducer, comparator or combiner", node.span)

    def _chosen(self, options: Sequence[maps.Choice]) -> Value:
        k, (*guarded, last) = self.k, options
        uniform = all(lanes_of(bound.value) == 1 for option in guarded for bound in option.bounds)
        if guarded and uniform and any(option.operand not in self.sources and option.at for option in options):
            for option in options:
                if option.is_fixed:  # no branch can use another's values, nor hoist its own out of a loop
                    self(option.operand, option.at)
            lanes = max(lanes_of(*option.at) for option in options)
            result = k.variable(k.poison(last.operand.dtype, lanes))
            self._branch(options, result.set)
            return result.get()
        value = self(last.operand, last.at)
        for operand, at, bounds in reversed(guarded):
            value = k.select(holds(k, bounds), self(operand, at), value)
        return value

    def _branch(self, options: Sequence[maps.Choice], keep: Callable[[Value], None]) -> None:
        """Compute only the option that applies. Only a concatenation has more than two, and they are in order."""
        if len(options) == 1:
            keep(self(options[0].operand, options[0].at))
            return
        half = len(options) // 2
        bounds = options[half - 1].bounds
        if half > 1:  # any of the first half will do, so only the last one's upper bounds matter
            bounds = tuple([bound._replace(low=bound.value.low) for bound in bounds])
        with self.k.when(holds(self.k, bounds)):
            self._branch(options[:half], keep)
        with self.k.otherwise():
            self._branch(options[half:], keep)

    def lookup(self, node: Node, at: MultiIndex, limit: int) -> Index:
        """An element of an integer array, clamped to lie from 0 to `limit`, as an index."""
        k, value = self.k, self(node, at)
        if value.constant is not None:
            return Index.of(min(max(int(value.constant), 0), limit))
        value = k.max(value, 0) if value.dtype.is_signed else value
        value = unsigned(k.min(value, limit) if limit < value.dtype.max else value)
        return self.lookups.setdefault((value.name, limit), as_index(value, 0, limit))

    def call(self, computation: Computation, arguments: Sequence[Value]) -> list[Value]:
        """The results of a computation on scalars, such as a reducer or a comparator, in each lane."""
        if any(value.lanes > 1 for value in arguments) and not is_elementwise(computation):
            return nested.lane_by_lane(self, computation, arguments)
        inner = Elemental(self.k, {})
        for parameter, value in zip(computation.parameters, arguments, strict=True):
            inner.assume(parameter, value)
        return [value for result in computation.results for value in inner.all(result, ())]


def _is_at_hand(values: Sequence[Value] | None) -> bool:
    """Whether they have been emitted, in scopes that are still open."""
    if values is None:
        return False
    return values[0].scope.is_open if len(values) == 1 else all(value.scope.is_open for value in values)
