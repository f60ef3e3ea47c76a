#!/usr/bin/env python3
"""`tiger train`, as one rank of `deepspeed` or `torchrun`:

deepspeed launch/train.py --config cc12m --data SHARDS --run RUN
"""

import sys

from tiger_gan.pipeline.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
