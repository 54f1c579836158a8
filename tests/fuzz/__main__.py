"""python -m tests.fuzz --programs 20000: compare the passes with the evaluator, for longer."""

import argparse
import sys

from tests.fuzz import campaign


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--cuda-every", type=int, default=10, help="batch; 0 for llvm alone")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    args = parser.parse_args()
    failed, counts = 0, {}
    for failures, counts in campaign.run(args.seed, args.programs, args.cuda_every):
        for failure in failures:
            failed += 1
            shown = campaign.shrunk(failure) if failed <= args.shrink else failure.summary
            print(shown, flush=True)
        if counts["programs"] % 500 == 0:
            print(f"{counts['programs']} programs, {failed} failures", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    print(f"{failed:>12,}  failures")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
