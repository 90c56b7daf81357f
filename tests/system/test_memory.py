import sys

import pytest
from support.processes import run_script


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mappings")
def test_llvm_is_paged_out_after_a_long_compile_and_still_works():
    script = """
        import re, numpy as np, hlow, hlow.system.compiling

        def resident_code():
            mappings = re.findall(r"r-xp .*libllvmlite.*\\n(?:.*\\n)*?Rss: *(\\d+)", open("/proc/self/smaps").read())
            return sum(map(int, mappings))

        for size, long in (5, 1e9), (6, -1), (7, 1e9):
            hlow.system.compiling._LONG = long
            run = hlow.compile(f"y = negate(f32[{size}] parameter(0))")
            assert run(np.ones(size, np.float32))[0].sum() == -size
            print(resident_code())
    """
    before, after, again = map(int, run_script(script).split())
    assert after < min(before, again) / 2
