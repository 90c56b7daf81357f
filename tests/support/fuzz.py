"""Compare a device with the interpreter on random programs.

    PYTHONPATH=tests python -m support.fuzz --count 1000 [--seed 0] [--device cpu] [--out failures]

Programs run in a worker process, so a crash or a hang fails only one. Each failure is shrunk, and written as
SEED.hlo, with its arguments' bytes in SEED.npz; `--replay SEED.hlo` runs it again. `--device xla` compares with XLA.
"""

import argparse
import random
import sys
from pathlib import Path

import numpy as np
from support.observing import observed
from support.random_programs import Program, random_program
from support.workers import Isolated, outcome

import hlow
from hlow.interpreter import evaluate
from hlow.ir import Computation, Module, Op, Shape, build
from hlow.ir.trees import flatten


def run_on_xla(program):
    import jax
    from jax._src.lib import xla_client
    from jax.extend.backend import get_backend, get_compile_options

    proto = xla_client.hlo.hlo_module_from_text(str(program.module)).as_serialized_hlo_module_proto()
    text = xla_client._xla.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
    backend = get_backend("cpu")
    device = backend.devices()[0]
    with jax.enable_x64():
        executable = backend.compile_and_load(text, [device], get_compile_options(1, 1))
        return executable.execute([jax.device_put(x, device) for x in program.arguments])


def difference(program, device):
    """How the device's results differ from the interpreter's, or None."""
    wanted = flatten(evaluate(program.module.entry, program.arguments))
    arguments = [x.copy() for x in program.arguments]
    donated = [i for i, x in enumerate(arguments) if x.size % 3 == 1]  # by a rule that shrinking leaves alone
    if device == "xla":
        results = run_on_xla(program)
    else:
        run = hlow.compile(program.module, device=device, donate=donated, cache=False, matmul_precision="highest")
        results = run(*arguments)
    if any(x.tobytes() != program.arguments[i].tobytes() for i, x in enumerate(arguments) if i not in donated):
        return "an argument was overwritten"
    return mismatch(results, wanted)


def mismatch(results, wanted):
    """The first difference, or None. The sign of a zero or a NaN does not count."""
    for i, (got, want) in enumerate(zip(map(np.asarray, results), wanted, strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"result {i} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        with np.errstate(all="ignore"):
            wrong = (got != want) & ((got == got) | (want == want))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"result {i}: {wrong.sum()} of {want.size} differ; at {list(at)} got {got[at]}, not {want[at]}"
    return None


def failure_of(program, device):
    """What kind of failure this is, and its details; or None."""
    return outcome(lambda: (found := difference(program, device)) and ("wrong", found))


def _failure_of_text(text, arguments, device):
    return failure_of(Program(hlow.parse(text), arguments), device)


class Worker:
    """Runs programs in another process."""

    def __init__(self, device):
        self.device, self._check = device, Isolated(_failure_of_text)

    def failure(self, program):
        return self._check(str(program.module), program.arguments, self.device)


def _cut(program, results, inputs):
    """The part of a program that makes `results`, with the values in `inputs` as its arguments."""
    stand_ins = {node: build.parameter(0, node.type) for node in inputs}
    new = build.substitute(program.module.entry, stand_ins)
    needed = set(Computation("", [], build.tuple_of(new[x] for x in results)).nodes)
    kept = [node for node in inputs if stand_ins[node] in needed]
    parameters = {node: build.parameter(i, node.type) for i, node in enumerate(kept)}
    new = build.substitute(program.module.entry, parameters)
    entry = Computation("main", list(parameters.values()), build.tuple_of(new[x] for x in results))
    return Program(Module("random", entry), [np.array(inputs[node]) for node in kept])


def _smaller(program):
    """Programs with an earlier or fewer results, or with some value made an argument."""
    entry = program.module.entry
    inputs, values = dict(zip(entry.parameters, program.arguments)), dict(observed(entry, program.arguments))
    arrays = [node for node in entry.nodes if isinstance(node.type, Shape) and node.op is not Op.PARAMETER]
    for node in arrays:
        if node.operands and entry.results != (node,):
            yield _cut(program, [node], inputs)
    for i in range(len(entry.results) if len(entry.results) > 1 else 0):
        yield _cut(program, entry.results[:i] + entry.results[i + 1 :], inputs)
    for node in reversed(arrays):
        if node.operands:
            yield _cut(program, entry.results, inputs | {node: values[node]})


def shrunk(program, failure, worker):
    """A small program that fails in the same way, and its failure."""
    for candidate in _smaller(program):
        found = worker.failure(candidate)
        if found and found[0] == failure[0]:
            return shrunk(candidate, found, worker)
    return program, failure


def save(program, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(program.module))
    np.savez(path.with_suffix(".npz"), *[np.frombuffer(x.tobytes(), np.uint8) for x in program.arguments])


def load(path):
    module, saved = hlow.load(path), np.load(path.with_suffix(".npz"))
    shapes = module.entry.parameter_shapes
    return Program(module, [saved[f"arr_{i}"].view(x.dtype.numpy).reshape(x.dims) for i, x in enumerate(shapes)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; each next one has the next")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("failures"))
    parser.add_argument("--replay", type=Path)
    args = parser.parse_args()
    if args.replay:
        return difference(load(args.replay), args.device)

    worker, kinds = Worker(args.device), []
    for seed in range(args.seed, args.seed + args.count):
        program = random_program(random.Random(seed), portable=args.device == "xla")
        if failure := worker.failure(program):
            if failure[0] not in kinds or failure[0] in ("wrong", "crash"):  # one exception is one fault
                program, failure = shrunk(program, failure, worker)
                save(program, args.out / f"{seed}.hlo")
            kinds.append(failure[0])
            print(f"seed {seed}: {failure[0]}: {' '.join(failure[1].split())}", flush=True)
    print(f"{args.count - len(kinds)} passed, {len(kinds)} failed")
    return int(bool(kinds))


if __name__ == "__main__":
    sys.exit(main())
