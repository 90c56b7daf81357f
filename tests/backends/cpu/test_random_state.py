from concurrent.futures import ThreadPoolExecutor

import hlow

DRAWS = 20_000
DRAWING = f"""
more {{ s = (s32[], u64[{DRAWS}]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant({DRAWS})
    ROOT r = pred[] compare(i, n), direction=LT }}
draw {{ s = (s32[], u64[{DRAWS}]) parameter(0)  i = s32[] get-tuple-element(s), index=0
    drawn = u64[{DRAWS}] get-tuple-element(s), index=1  state = u64[2] rng-get-and-update-state(), delta=1
    low = u64[1] slice(state), slice={{[0:1]}}  one = s32[] constant(1)  next = s32[] add(i, one)
    all = u64[{DRAWS}] dynamic-update-slice(drawn, low, i)  ROOT r = (s32[], u64[{DRAWS}]) tuple(next, all) }}
ENTRY main {{ i = s32[] constant(0)  none = u64[{DRAWS}] iota(), iota_dimension=0
    s = (s32[], u64[{DRAWS}]) tuple(i, none)  ROOT w = (s32[], u64[{DRAWS}]) while(s), condition=more, body=draw }}
"""


def test_threads_in_one_executable_never_draw_the_same_counter():
    run = hlow.compile(DRAWING)
    with ThreadPoolExecutor(4) as pool:
        drawn = [n for _, each in pool.map(lambda _: run(), range(40)) for n in each.tolist()]
    assert len(set(drawn)) == 40 * DRAWS
