# The fast-learning recipe of docs/learning.md, at 64 px on one CPU core. It is the first stage of examples/flowers.
model:
  size: 64
  blocks: light
  width: 32
towers:
  clip: {weight: 0} # it only encodes the captions
  dino: {name: vit_small_patch16_224.dino, size: 64, layers: [1, 3, 6], weight: 1}
  resnet: {name: resnet18.a1_in1k, size: 64, layers: [1, 2, 3]}
heads:
  per_token: true
  width: 64
train:
  steps: 2500
  batch_size: 8
  lr_g: 2e-3
  lr_d: 2e-3
  beta2: 0.99
  orthogonal_step: 0.5
  warmup_steps: 20
  clip_weight: 0
  coupling: 0.9
  calibration: 2048
  ema_ramp: 0.06
  precision: fastest
checkpoint:
  every: 500
eval:
  samples: 500
  metrics: [fd_dinov2, precision, recall, diversity, clip_score]
  dino: {name: vit_small_patch14_dinov2.lvd142m, size: 112}
