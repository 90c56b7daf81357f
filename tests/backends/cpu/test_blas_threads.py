import ctypes
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_script
from support.waiting import wait_until

import hlow
from hlow.backends.cpu.runtime import blas_threads
from hlow.backends.cpu.runtime.abi import BlasUse, Slot
from hlow.backends.cpu.runtime.blas_threads import BLAS
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.llvm.structs import Words

SETTINGS = ProgramSettings.new(blas_threads=3)
CONTEXT = Words(SETTINGS.address if slot is Slot.PROGRAM else 0 for slot in Slot)


def use(how):
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(blas_threads.prepare())(CONTEXT.address, how)


@pytest.fixture
def counts():
    """The counts of threads that a mock library has had, from its own 8."""
    blas_threads.prepare()
    counts, real = [8], (BLAS.get_threads, BLAS.set_threads)
    mocks = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: counts[-1]), ctypes.CFUNCTYPE(None, ctypes.c_int)(counts.append)
    BLAS.get_threads, BLAS.set_threads = (ctypes.cast(x, ctypes.c_void_p).value for x in mocks)
    yield counts
    BLAS.get_threads, BLAS.set_threads = real


def eigenvalues(*dims, **options):
    jnp = pytest.importorskip("jax.numpy")
    x = np.random.default_rng(0).standard_normal(dims, np.float32)
    x += x.swapaxes(-1, -2).copy()
    (got,) = hlow.compile(hlow.lower(jnp.linalg.eigvalsh, x), **options)(x)
    np.testing.assert_allclose(got, np.linalg.eigvalsh(x), atol=1e-3)


@pytest.mark.parametrize(
    "dims, threads, wanted",
    [((16, 16), 3, [8]), ((4, 100, 100), 3, [8, 1, 8]), ((448, 448), 3, [8, 3, 8]), ((448, 448), 9, [8])],
)
def test_a_matrix_gets_the_threads_that_its_size_is_worth(counts, dims, threads, wanted):
    eigenvalues(*dims, threads=threads)
    assert counts == wanted


def test_serial_users_share_a_turn_and_none_overtakes_a_threaded_one(counts):
    use(BlasUse.SERIAL)
    use(BlasUse.SERIAL)
    tickets = BLAS.tickets
    with ThreadPoolExecutor(2) as pool:
        for i, how in enumerate([BlasUse.THREADED, BlasUse.SERIAL], 1):
            pool.submit(lambda how: (use(how), use(BlasUse.NONE)), how)
            wait_until(lambda i=i: BLAS.tickets == tickets + i)
        use(BlasUse.NONE)
        while_one_is_left = list(counts)
        use(BlasUse.NONE)
    assert (while_one_is_left, counts) == ([8, 1], [8, 1, 8, 3, 8, 1, 8])


def test_openblas_is_held_to_one_thread_and_a_child_gets_them_back():
    blas_threads.prepare()
    if not BLAS.get_threads:
        pytest.skip("SciPy's library is not OpenBLAS")
    script = """
        import os
        from ctypes import CFUNCTYPE, c_int, c_int64
        from hlow.backends.cpu.runtime.blas_threads import BLAS, prepare
        from hlow.backends.cpu.runtime.context import ProgramSettings
        from hlow.llvm.structs import Words

        settings = ProgramSettings.new(blas_threads=2)
        context = Words([settings.address] * 20)
        use, count = CFUNCTYPE(None, c_int64, c_int64)(prepare()), CFUNCTYPE(c_int)(BLAS.get_threads)
        CFUNCTYPE(None, c_int)(BLAS.set_threads)(3)
        use(context.address, 1)
        print(count(), flush=True)
        if os.fork() == 0:
            before = count()
            use(context.address, 2)
            print(before, count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(textwrap.dedent(script)) == "1\n3 2\n"
