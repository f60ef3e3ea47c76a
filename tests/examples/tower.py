"""A tower with weights from a local file."""

import os

import timm


def resnet():
    return timm.create_model("resnet10t", num_classes=0, checkpoint_path=os.environ["MY_TOWER_WEIGHTS"])
