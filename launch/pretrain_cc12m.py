#!/usr/bin/env python3
"""`tiger pretrain`, with `cc12m` as its default config:

ray job submit --working-dir . -- launch/pretrain_cc12m.py --source CC12M --eval_source COCO --run RUN
"""

import sys

from tiger_gan.pipeline.cli import main

if __name__ == "__main__":
    main(["pretrain", "--config", "cc12m", *sys.argv[1:]])
