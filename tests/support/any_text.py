"""What must hold of any text at all. Each check raises if it does not, and lets no `HlowError` out."""

import math
import re

import numpy as np

import hlow
from hlow.frontends.literals import random_array
from hlow.ir import Op, Shape
from hlow.ir.shapes import UNKNOWN
from hlow.ir.verifier import verify

_MOST_ELEMENTS_RUN = 20_000
_CHECKED_LATER = {"custom_call_target", "channel_id"}
_MAY_NOT_END = {Op.WHILE, Op.LOOP, Op.INFEED}


def module_in(text):
    """None if the text is refused. Otherwise a module, which verifies, and prints as text that parses back to it."""
    try:
        module = _parsed(text)
    except hlow.HlowError as error:
        assert error.message in str(error)
        return None
    try:
        verify(module)
        again = hlow.parse(str(module))
    except hlow.HlowError as error:
        raise AssertionError(f"parsed, but then: {error.message}") from error
    if again.entry != module.entry:
        # A pad of no axes is printed as a copy; a large constant or a NaN in an attribute equals only itself.
        is_respelled = any(x.op is Op.PAD and not x.dims for x in _nodes(module))
        assert is_respelled or _parsed(text).entry != module.entry, "the printed text is another program"
    return module


def compiles(module, device):
    """False if the module is refused. A small one is also run, and must give results of its own types."""
    try:
        run = hlow.compile(module, device, cache=False, threads=1, replicas=_replicas_for(module))
        if run.replicas == 1 and _is_quick(module):
            generator = np.random.default_rng(0)
            results = run(*[random_array(shape, generator) for shape in _some_shapes(module)])
            for result, shape in zip(results, module.entry.result_shape.leaves(), strict=True):
                assert (result.dtype, len(result.shape)) == (shape.dtype.numpy, shape.rank)
    except hlow.HlowError as error:
        assert error.message in str(error)
        # Only a custom call's meaning, and the count of devices, are beyond the verifier.
        if isinstance(error, hlow.ShapeError) and not any(_CHECKED_LATER & x.attrs.keys() for x in _nodes(module)):
            raise AssertionError(f"verified, but then: {error.message}") from error
        return False
    return True


def _parsed(text):
    """Elided constants are made up unless they may be vast, and symbolic sizes become 4."""
    module = hlow.parse(text, seed=None if re.search(r"[\[<,x][0-9]{4}", text) else 0)
    return module.specialize(_some_shapes(module)) if module.specialize else module


def _some_shapes(module):
    leaves = [leaf for shape in module.entry.parameter_shapes for leaf in shape.leaves()]
    return [Shape(x.dtype, [4 if n == UNKNOWN else n for n in x.dims]) for x in leaves]


def _nodes(module):
    return [node for computation in module.computations() for node in computation.nodes]


def _replicas_for(module):
    """As many as its collectives name, if those are a few and the module does not say."""
    groups = [x.attrs.get(name, ()) for x in _nodes(module) for name in ("replica_groups", "source_target_pairs")]
    count = 1 + max((device for each in groups for group in each for device in group), default=0)
    return count if 1 < count <= 8 and module.partitioning.devices == 1 else None


def _is_quick(module):
    nodes = _nodes(module)
    grids = [leaf.dims for x in nodes for leaf in x.type.leaves()]
    grids += [[max(axis) for axis in x.attrs[name]] for x in nodes for name in ("window", "padding") if name in x.attrs]
    ends = not any(x.op in _MAY_NOT_END for x in nodes)
    return ends and all(math.prod(filter(None, sizes)) <= _MOST_ELEMENTS_RUN for sizes in grids)
