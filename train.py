"""Train a model: `python train.py model=vit ipu=pipeline4`. The config is in conf/; see `--help`."""

import sys

from ipu_core.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
