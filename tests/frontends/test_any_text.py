"""A seeded sample of what tools/fuzz_parsers.py does at length: any text gives a program or an HlowError."""

import random

import pytest
from support.any_text import compiles, module_in
from support.mutations import HLO, MLIR, Language, Mutator
from support.samples import samples

from hlow.ir import Op


def test_the_samples_are_programs_with_every_op_that_is_not_elementwise():
    modules = [module_in(text) for text in samples()]
    assert [text for text, module in zip(samples(), modules) if module is None] == []
    used = {node.op for module in modules for each in module.computations() for node in each.nodes}
    assert {op for op in Op if not op.elementwise} - used == {Op.LIBRARY_CALL, Op.HOST_CALL}


@pytest.mark.parametrize("language", [HLO, MLIR], ids=["hlo", "mlir"])
def test_mutants_compile_or_are_refused(language):
    generator, mutator = random.Random(0), Mutator([text for text in samples() if Language.of(text) is language])
    texts = [mutator.repair(mutator.mutate(generator, mutator.seed(generator))) for _ in range(1000)]
    modules = {}
    for text in texts:
        print(ascii(text[:2000]))  # the last one shown is the one at fault
        if module := module_in(text):
            modules[module.entry] = module
    compiled = 0
    for i, module in enumerate(list(modules.values())[:40]):
        print(module)
        compiled += compiles(module, "cpu" if i % 4 else "cuda-sim")
    assert compiled > 25
