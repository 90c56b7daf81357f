"""Short ways to write a program's text, and to run it on the interpreter."""

import numpy as np

from hlow.frontends import parse
from hlow.interpreter import evaluate
from hlow.ir import DType
from hlow.ir.trees import flatten
from hlow.ir.verifier import verify


def tensor(x):
    x = np.asarray(x)
    return "tensor<" + "".join(f"{n}x" for n in x.shape) + DType.of(x.dtype).mlir + ">"


def function(body, *arguments, result):
    """@main on arguments %a, %b, ..., whose `body` defines %r. In it $A, $B, ... are their types, $R the result's."""
    types = dict(zip("ABCDE", map(tensor, arguments))) | {"R": result}
    for letter, text in types.items():
        body = body.replace(f"${letter}", text)
    listed = ", ".join(f"%{name}: {tensor(x)}" for name, x in zip("abcde", arguments))
    return f"func.func @main({listed}) -> {result} {{\n  {body}\n  return %r : {result}\n}}\n"


def interpret(program, *arguments):
    """The flat results. The program must also verify, and print to text that parses to the same program."""
    module = parse(program) if isinstance(program, str) else program
    verify(module)
    assert parse(str(module)).entry == module.entry
    return flatten(evaluate(module.entry, arguments))
