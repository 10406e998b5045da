"""Compare many random models with eager PyTorch: `make differential COUNT=5000 SEED=0`."""

import argparse
import collections
import contextlib
import gc
import sys
import traceback

import torch
from against_eager import Outcome, compare
from helpers import row_programs_everywhere
from random_models import random_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # Or each collection goes through all of torch's objects.
    counts = collections.Counter()
    for done, seed in enumerate(range(arguments.first_seed, arguments.first_seed + arguments.count), start=1):
        case = random_case(seed)
        try:
            # These models are too small to get row programs by themselves.
            with row_programs_everywhere() if seed % 2 else contextlib.nullcontext():
                outcome = compare(case)
        except Exception:
            outcome = Outcome("crashed", traceback.format_exc(limit=-3))
        counts["float16" if case.half else "float32", outcome.verdict] += 1
        counts["of all", "fused and matched"] += bool(outcome.fused)
        if outcome.verdict != "matched":
            print(f"{outcome.verdict}: {outcome.reason}\n    {case}", flush=True)
        if done % 100 == 0 or done == arguments.count:
            print(f"{done} models:", ", ".join(f"{' '.join(key)} {n}" for key, n in sorted(counts.items())), flush=True)
    return int(any(verdict in ("differing", "crashed") for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
