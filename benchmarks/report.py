"""The median of several races, as Markdown tables and a chart, and whether they meet the targets.

    for i in 1 2 3; do python benchmarks/race.py --json race$i.json; done
    python benchmarks/report.py race?.json --chart docs/performance.svg

The chart needs matplotlib.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

from targets import exit_status, hold

RUN, FIRST = 2, 5  # the ratios' places in a row


def medians(paths):
    """For each workload: XLA's and hlow's milliseconds and their ratio, for a run and then for the first call."""
    samples = defaultdict(list)
    for path in paths:
        for result in json.loads(path.read_text()):
            pairs = result["run"], result["first"]
            samples[result["name"]].append([x for xla, ours in pairs for x in (xla * 1e3, ours * 1e3, xla / ours)])
    return {name: list(map(median, zip(*rows))) for name, rows in samples.items()}


def groups(results):
    """For each group, and last for all together: the mean run ratio, the worst, and the mean first-call ratio."""
    found = {}
    for group in [*dict.fromkeys(name.split("/")[0] for name in results), ""]:
        rows = [row for name, row in results.items() if name.startswith(group)]
        runs = [row[RUN] for row in rows]
        found[group or "**all**"] = geometric_mean(runs), min(runs), geometric_mean(row[FIRST] for row in rows)
    return found


def print_verdicts(results, slack):
    *each, (run, worst, first) = groups(results).values()
    for figure, target, name in (
        (run, 2.5, "run"),
        (min(group[0] for group in each), 1.3, "run, the worst group"),
        (worst, 0.9, "run, the worst workload"),
        (first, 1.5, "first call"),
        (min(group[2] for group in each), 1.0, "first call, the worst group"),
    ):
        hold(figure >= target * slack, f"{name}: {figure:.2f}x, for a target of {target * slack:.2f}x")


def print_tables(results):
    print("| Group | Run | Worst run | First call |\n| --- | ---: | ---: | ---: |")
    for group, figures in groups(results).items():
        print("| {} | {:.2f}x | {:.2f}x | {:.2f}x |".format(group, *figures))
    print("\n| Workload | XLA ms | hlow ms | Run | XLA first, ms | hlow first, ms | First call |")
    print("| --- |" + " ---: |" * 6)
    for name, row in results.items():
        print("| {} | {:.3f} | {:.3f} | {:.2f}x | {:.0f} | {:.0f} | {:.2f}x |".format(name, *row))


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    names = list(results)[::-1]
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(9, 0.19 * len(names) + 1), layout="constrained")
    for panel, column, title in zip(panels, (RUN, FIRST), ("Run", "First call")):
        ratios = [results[name][column] for name in names]
        panel.barh(names, [r - 1 for r in ratios], left=1, color=["#2a6fb0" if r >= 1 else "#c8553d" for r in ratios])
        panel.set(xscale="log", title=f"{title}: XLA's time over hlow's", ylim=(-1, len(names)))
        ticks = [t for t in (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64) if min(ratios) / 2 < t < 2 * max(ratios)]
        panel.set_xticks(ticks, [f"{t:g}x" for t in ticks])
        panel.minorticks_off()
        panel.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--jittered", action="store_true", help="the races had --jitter: allow 10%% less")
    args = parser.parse_args()
    print_tables(medians(args.races))
    print_verdicts(medians(args.races), 0.9 if args.jittered else 1)
    if args.chart:
        draw(medians(args.races), args.chart)
    sys.exit(exit_status())
