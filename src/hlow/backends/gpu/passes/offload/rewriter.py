"""The GEMM rewriter: large dots and convolutions become library calls. In XLA: GemmRewriter and ConvRewriter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hlow.analysis.matmuls import Convolution, Dot, MatMul, is_better_as_reduction
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind
from hlow.backends.gpu.passes.offload import convolutions, dots
from hlow.backends.gpu.passes.offload.epilogues import Relaxations, extended
from hlow.backends.gpu.passes.offload.offers import Offer
from hlow.backends.gpu.tuning import LIBRARY_MIN_MULTIPLICATIONS
from hlow.errors import DeviceError
from hlow.ir import Computation, Node, Op
from hlow.ir.dtypes import C64, F32
from hlow.ir.records import dataclass
from hlow.ir.rewrite import CONTROL_FLOW, Rebuilder, map_callees
from hlow.options import Options
from hlow.passes.dots.dilations import with_padding_multiplied


@dataclass(frozen=True)
class Offload:
    """Replace each large dot or convolution, with its epilogue, by a library call that carries a description.

    Before:
        d = f32[64,96] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        b = f32[64,96] broadcast(bias), dimensions={1}
        y = f32[64,96] add(d, b)
    After:
        r = (f32[64,96]) library-call(x, w, bias), name=matmul, description="f32[1,64,512]/(32768,512,1) x ... + bias"
        y = f32[64,96] get-tuple-element(r), index=0

    What the library refuses is offered again with a shorter epilogue, and at last left to a generated kernel.
    """

    accepts: Callable[[ProblemDescription], bool]
    options: Options

    def rewrite_complex(self, computation: Computation) -> Computation:
        """Runs before complex numbers are split into parts."""
        return self._rewrite(computation, is_complex=True)

    def rewrite_real(self, computation: Computation) -> Computation:
        """Runs once transposes and constants have settled."""
        return self._rewrite(computation, is_complex=False)

    def _rewrite(self, within: Computation, *, is_complex: bool) -> Computation:
        offers, new = self._offers(within, is_complex), Rebuilder(within)
        for old in within.nodes:
            node = _built(offers[old], new) if old in offers else new.on_new_operands(old)
            node.origin = node.origin or old.origin
            if old.op in CONTROL_FLOW:
                node = map_callees(node, partial(self._rewrite, is_complex=is_complex))
            new[old] = node
        return new.finish()

    def _offers(self, within: Computation, is_complex: bool) -> dict[Node, Offer]:
        """The accepted offers, each under the last instruction that it covers."""
        found, taken = {}, set[Node]()
        for node in within.nodes if self.options.dot_strategy in ("auto", "blas") else ():
            is_matmul = node.op in (Op.DOT, Op.CONVOLUTION) and node.dtype.is_complex == is_complex
            if is_matmul and (offer := self._accepted(node, within, taken)):
                found[offer.covered[-1]] = offer
                taken.update(offer.covered)
        return found

    def _accepted(self, node: Node, within: Computation, taken: set[Node]) -> Offer | None:
        if not all(x.shape.size for x in (node, *node.operands)) or not self._is_large(MatMul.of(node)):
            return None
        is_dot = node.op is Op.DOT
        plain = dots.offer(Dot(node), within.users[node]) if is_dot else convolutions.offer(Convolution(node))
        if plain is None:
            return None
        allows_low_precision, excess = self._allows_low_precision(node), self.options.excess_precision
        may_use_tf32 = allows_low_precision and node.operands[0].dtype in (F32, C64)
        may_approximate = may_use_tf32 or (allows_low_precision and excess)
        relaxations = Relaxations(may_approximate, may_skip_roundings=excess)
        plain = plain.described(may_use_tf32=may_use_tf32, is_tuned=self.options.autotune)
        offers = [plain]
        if node.dtype is F32 and node.operands[0].dtype.is_narrow_float:  # which cuDNN has no ready kernel for
            offers.insert(0, plain.widened())
        if plain.description.kind is not ProblemKind.INPUT_GRADIENT:  # whose result is not yet final
            offers = [longer for x in offers for longer in extended(x, within, taken, relaxations)]
        try:
            return next((x for x in reversed(offers) if self.accepts(x.description)), None)
        except DeviceError as error:
            instead = 'dot_strategy="packed" needs no library'
            raise DeviceError(f"{error.message}; {instead}", node.span) from error

    def _is_large(self, matmul: MatMul) -> bool:
        work = matmul.node.shape.size * matmul.depth
        is_tiny = isinstance(matmul, Dot) and is_better_as_reduction(matmul)  # however many there are in the batch
        return self.options.dot_strategy == "blas" or (work >= LIBRARY_MIN_MULTIPLICATIONS and not is_tiny)

    def _allows_low_precision(self, node: Node) -> bool:
        asked = [self.options.matmul_precision, *map(str.lower, node.attrs["operand_precision"])]
        return "highest" not in asked and node.attrs.get("algorithm", "") in ("", "dot_tf32_tf32_f32")


def _built(offer: Offer, new: Rebuilder) -> Node:
    result, matmul = offer.built(new), offer.covered[0]
    if offer.description.kind is not ProblemKind.INPUT_GRADIENT:
        return result
    # A gradient is defined by the elements alone, so the library need not multiply the padding.
    return with_padding_multiplied(Convolution(new.on_new_operands(matmul)), result)
