# The paper's architecture and losses on two CPU cores: the baseline of docs/learning.md. Its shapes stay blobs.
model:
  size: 64
  width: 16
towers:
  clip:
    size: 64
  dino:
    name: vit_small_patch16_224.dino
    size: 64
    weight: 1
heads:
  width: 64
  kernel: 1
  assessor_width: 64
  assessor_kernel: 1
  projection: true # without it, colours ignore the captions for far longer than the demo runs
train:
  steps: 300
  batch_size: 16
  lr_g: 5e-4
  lr_d: 1e-3
  crop: 0.85
  ema_ramp: 0.1
  ema_half_life: 550
  log_every: 5
checkpoint:
  every: 150
eval:
  samples: 96 # scoring shares the cores with training
  metrics: [fd_dinov2, precision, recall, diversity, clip_score]
  dino:
    name: vit_small_patch14_dinov2.lvd142m
    size: 112
