# The second stage of examples/flowers. DINO sees the image enlarged and to its last block, which triples a step's cost.
# Give it a run of `flowers_draft` as --train.start_from.
base: flowers_draft
towers:
  dino: {size: 128, layers: [3, 7, 12]}
heads:
  width: 128
train:
  steps: 3500
  decay: linear
  decay_start: 1000
  decay_steps: 2500
  decay_to: 0.1
  ema_ramp: 0.1
