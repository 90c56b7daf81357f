import warnings

import pytest

import hlow


@pytest.fixture
def gpu(monkeypatch):
    """The mock of NVIDIA's driver that the device "cuda" now is."""
    pytest.importorskip("nvmath.bindings", reason="NVIDIA has no bindings for this system")
    if "cuda:0" in hlow.devices():
        pytest.skip("the mock is for a machine with no GPU")
    from support import mock_gpu

    with mock_gpu.installed(monkeypatch) as mock:
        yield mock


@pytest.fixture
def cuda(request):
    """Makes "cuda" a real GPU if there is one; else gives the mock. Nothing may be left to the host with a warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=RuntimeWarning, module="hlow.backends.gpu.cuda")
        yield None if "cuda:0" in hlow.devices() else request.getfixturevalue("gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
