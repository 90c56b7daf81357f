"""A kernel is compiled once in a process and on a machine, and never stands in for another."""

import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, compilation_of

import hlow
from hlow.backends.cpu import pipeline, tuning
from hlow.backends.cpu.emitters.kernels import KernelEmitter
from hlow.llvm import compile_queue, kernel_cache
from hlow.llvm.incremental import IncrementalUnit
from hlow.llvm.kernel_cache import Bundle, Member
from hlow.llvm.processors import host_target
from hlow.system import fingerprint, store

X = np.arange(96 * 96, dtype=np.float32).reshape(96, 96) % 7


@pytest.fixture
def compiled(monkeypatch):
    """The stem of the name of each function that LLVM is given, in a process that has compiled none."""
    hlow.compile("y = negate(f32[3] parameter(0))")  # and so the runtime is there
    kernel_cache.forget()
    stems, emit = [], compile_queue.emit_object

    def emit_object(text, target, optimise):
        stems.extend(re.findall(r"define weak_odr .*?@([a-z]+)", text))
        return emit(text, target, optimise=optimise)

    monkeypatch.setattr(compile_queue, "emit_object", emit_object)
    return stems


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    return tmp_path


def check_model(edit, **options):
    """A GEMM, a sort, and one kernel that is edited."""
    module = hlow.lower(lambda x, y: (x @ x, lax.sort(x[0]), y * edit), X, X[0, :5])
    product, ordered, edited = hlow.compile(module, "cpu", **options)(X, X[0, :5])
    assert (product == X @ X).all() and (ordered == np.sort(X[0])).all() and (edited == X[0, :5] * edit).all()


def test_an_edit_writes_and_compiles_only_the_kernel_that_changed(compiled, monkeypatch):
    check_model(2)
    assert "microkernel" in compiled and compiled.count("kernel") > 2
    compiled.clear()
    written, emit = [], KernelEmitter._emit
    monkeypatch.setattr(KernelEmitter, "_emit", lambda *a, **k: written.append(a) or emit(*a, **k))
    check_model(3)
    check_model(2)
    assert sorted(compiled) == ["kernel", "run"] and len(written) == 1


@pytest.mark.parametrize("has_links", [True, False])
def test_another_process_does_the_same(compiled, folder, monkeypatch, has_links):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    check_model(2)
    kernel_cache.forget()
    compiled.clear()
    check_model(3)
    assert sorted(compiled) == ["kernel", "run"]


def test_a_program_that_is_not_to_be_cached_leaves_no_kernel_on_disk(compiled, folder):
    check_model(2, cache=False)
    assert not store.files()


def test_any_entry_may_be_damaged_or_be_another_s(compiled, folder, monkeypatch):
    monkeypatch.setattr(compile_queue, "_FULL_BATCH", 1)  # so that callers and callees are in different files
    check_model(2)
    paths = sorted(store.files())
    for edit, path in enumerate(paths, 3):
        data, another = path.read_bytes(), paths[edit - 4].read_bytes()
        path.write_bytes(data[:-1] if edit % 2 else another)
        kernel_cache.forget()
        check_model(edit)


def test_a_shared_file_counts_once(folder):
    keys = [str(i) * 64 for i in range(4)]
    store.write_shared(keys, "seal", store.CacheEntry(None, [bytes(40_000)]))
    assert 40_000 <= sum(map(store.bytes_in, store.files().values())) < 41_000
    assert all(store.read(key, seal="seal") and not store.read(key) for key in keys)


def test_a_bundle_serves_without_what_its_other_kernels_call(compiled):
    check_on_cpu(hlow.lower(lambda x: x @ x, X))
    check_on_cpu(hlow.lower(lambda x, y: (x[:48] @ x, y + 1), X, X[:1, :3]))
    compiled.clear()
    check_on_cpu(hlow.lower(lambda y: y + 1, X[:1, :3]))
    assert compiled == ["run"]


def softmax(x):
    return (y := jnp.exp(x - x.max(1, keepdims=True))) / y.sum(1, keepdims=True)


def test_a_symbol_stands_for_one_text(monkeypatch):
    """The same fusions, with each thing varied that their code depends on."""
    small, rows, large = X[0, :24], np.ones((256, 256), np.float32), np.ones((4096, 4096), np.float32)
    step, square = lambda y: y * y + 1, np.eye(600, dtype=np.float32)
    cases = [
        (step, [small], {}),
        (step, [small], {"donated": [0]}),
        (lambda y: lax.fori_loop(0, 9, lambda _, y: step(y), y), [small], {}),
        (lambda y: lax.fori_loop(0, 9999, lambda _, y: step(y), y), [small], {}),
        (step, [X], {}),
        (lambda y, z: (step(y), jnp.sin(z)), [X, large], {}),
        (softmax, [rows], {}),
        (softmax, [rows], {"threads": 16}),
        (lambda y, z: (softmax(y), jnp.sin(z)), [rows, large], {}),
        (lambda y: y @ y, [X], {}),
        (lambda y: y @ y, [X], {"dot_tile_rows": 3}),
        (lambda y: y @ y, [X], {"dot_strategy": "blas"}),
        (lambda y, z: (lax.linalg.qr(z)[1], y @ y), [X, square], {"dot_strategy": "blas"}),
        (lambda y, z: (y @ y, lax.linalg.qr(z)[1]), [X, square], {"dot_strategy": "blas"}),
    ]
    monkeypatch.setattr(compile_queue.CompileQueue, "start_full_batches", lambda _: None)
    texts, count = {}, 0
    for function, arguments, options in cases:
        unit = IncrementalUnit(host_target(), "settings of which the cache has nothing")
        pipeline.generate(compilation_of(hlow.lower(function, *arguments), **options), unit.target, None, unit)
        count += len(unit.globals)
        assert all(texts.setdefault(symbol, text) == text for symbol, text in unit.globals.items())
    assert len(texts) < count


def test_tuning_is_in_the_key(compiled, monkeypatch):
    check_model(2)
    first = sorted(compiled)
    compiled.clear()
    monkeypatch.setattr(tuning, "GEMM_CALL_COST", tuning.GEMM_CALL_COST + 1)
    check_model(2)
    assert sorted(compiled) == first


def test_threads_share_it(compiled):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_model, [2, 3, 2, 4] * 2))


def test_a_process_keeps_only_what_it_used_last(compiled, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 100_000)
    for i in range(50):
        kernel_cache.keep("scope", Bundle(bytes(10_000), {f"@f{i}": Member("", [])}))
        assert kernel_cache.find("scope", "@f0")
    kept = [i for i in range(50) if ("scope", f"@f{i}") in kernel_cache._young.bundles | kernel_cache._old.bundles]
    assert len(kept) <= 10 and kept[-2:] == [48, 49]
