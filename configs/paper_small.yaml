# The paper's architecture and losses on one GPU, in minutes.
model:
  width: 32
towers:
  dino:
    name: vit_small_patch16_224.dino
train:
  steps: 2000
  batch_size: 64
  crop: 0.85
  log_every: 20
checkpoint:
  every: 500
eval:
  samples: 2000
  metrics: [fd_dinov2, precision, recall, diversity, clip_score]
  dino:
    name: vit_small_patch14_dinov2.lvd142m
