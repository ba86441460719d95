"""Runs `restride bench --quick` with two builds in turns, and compares them.

python benchmarks/builds.py .ci/windows      # this Python's build beside the Windows one
python benchmarks/builds.py other/bin/python --threads 1

The bench's mean is a ratio to the system's own memcpy, so this also shows both sides of it.
"""

import argparse
import json
import subprocess
import sys
from statistics import geometric_mean, median


def run_bench(python: str, options: list[str]) -> dict[str, float]:
    command = [python, "-m", "restride", "bench", "--quick", "--json", *options]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def mean_time(part: str, name: str) -> float:
        return geometric_mean(case["seconds"][name] for case in report[part])

    return {
        "Restride, large cases (ms)": mean_time("cases", "restride") * 1e3,
        "memcpy, large cases (ms)": mean_time("cases", "memcpy") * 1e3,
        "the bench's mean": report["summary"]["restride"]["geometric_mean"],
        "Restride, 1 KiB to 4 MiB (us)": mean_time("sizes", "restride") * 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("python", help="the program that runs the other build")
    parser.add_argument("--turns", type=int, default=11)
    args, options = parser.parse_known_args()
    turns = [
        (run_bench(sys.executable, options), run_bench(args.python, options))
        for _ in range(args.turns)
    ]
    print(f"{'Medians of the turns':32}{'this':>8}{'other':>8}{'ratio':>8}   range of the ratio")
    for name in turns[0][0]:
        this, other = (median(turn[side][name] for turn in turns) for side in (0, 1))
        ratios = [theirs[name] / ours[name] for ours, theirs in turns]
        print(
            f"{name:32}{this:8.2f}{other:8.2f}{median(ratios):8.2f}"
            f"   {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
