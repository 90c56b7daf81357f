import signal

import pytest

from hlow.passes.runner import PassRunner

PassRunner.always_verifies = True


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and then a test that stops an endless loop with it would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_cache(tmp_path_factory):
    """Tests are of the compiler, so they compile; and those of the cache keep out of the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLOW_CACHE", "off")
        patch.setenv("HLOW_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
