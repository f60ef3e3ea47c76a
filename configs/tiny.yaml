# Seconds on a CPU, with small random towers and no download. It tries the machinery, and learns nothing of use.
model:
  size: 64
  width: 4
towers:
  clip: {name: toy-clip.random, size: 64, layers: [1, 2, 3]}
  dino: {name: toy-vit.random, size: 64, layers: [1, 2, 3]}
heads:
  width: 16
  assessor_width: 16
train:
  steps: 20
  batch_size: 16
  log_every: 1
checkpoint:
  every: 10
eval:
  samples: 32
  dino: {name: toy-vit.random, size: 64}
  clip: {name: toy-clip.random, size: 64}
