"""Verdicts on figures, so that a benchmark can fail."""

_missed = []


def hold(is_met, report):
    """Print a figure, and whether it meets its target."""
    print(f"{'pass' if is_met else 'FAIL'}  {report}", flush=True)
    if not is_met:
        _missed.append(report)


def exit_status():
    return int(bool(_missed))
