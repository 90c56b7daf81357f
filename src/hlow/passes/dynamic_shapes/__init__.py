"""The dynamic padder: bounded dynamic shapes become arrays of the bounds' sizes, with their real sizes beside them.

Before:
    x = f32[<=8] parameter(0)
    y = f32[] reduce(x, zero), dimensions={0}, to_apply=add
After:
    x = f32[8] parameter(0)
    n = s32[] parameter(1)
    m = f32[8] select(iota < n, x, zero)
    y = f32[] reduce(m, zero), dimensions={0}, to_apply=add

The real elements start at index 0 on each axis. Padding may hold anything, so an op that would mix it into a real
element masks it first. A size is always within its bound: one that is not is clamped, and reported as a fault.
"""
