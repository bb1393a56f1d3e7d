"""Profile an epoch of each recipe: the time outside convolutions and matrix products."""

import argparse
import tempfile

from contest import format_probe_override, run_training
from epochs import STUDIES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=STUDIES)
    options = parser.parse_args(namespace=argparse.Namespace(device="cpu"))
    print("| Recipe | In those kernels | In other kernels | In Python and files | Largest others |")
    print("|---|--:|--:|--:|---|")
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as out:
            _, cells = run_training(
                options, out, f"experiment={recipe}", format_probe_override("ProfileSecondEpoch")
            )
        print(f"| `{recipe}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
