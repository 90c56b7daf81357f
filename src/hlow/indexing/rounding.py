"""Sizes rounded to whole tiles and to powers of two, and split into factors."""


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`; 1 for 0."""
    return 1 << max(n.bit_length() - 1, 0)


def prime_factors(n: int) -> list[int]:
    factors, p = [], 2
    while n > 1:
        p = p if p * p <= n else n
        while n % p == 0:
            factors.append(p)
            n //= p
        p += 1
    return factors
