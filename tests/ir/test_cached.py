from hlow.ir.cached import cached


class Counter:
    calls = 0

    @cached
    def first(self):
        """The count when first asked."""
        Counter.calls += 1
        return Counter.calls


def test_each_instance_computes_its_value_once():
    a, b = Counter(), Counter()
    assert (a.first, b.first, a.first) == (1, 2, 1)
    assert Counter.first.__doc__ == "The count when first asked."
