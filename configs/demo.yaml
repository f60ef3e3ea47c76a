# The `flowers_draft` recipe, made narrower and shorter: the real towers on two CPU cores, in minutes.
base: flowers_draft
model:
  width: 24
towers:
  dino: {size: 96, layers: [1, 3, 7]}
train:
  steps: 800
  group_size: 4 # so that two workers can share a batch
  calibration: 512
  log_every: 10
checkpoint:
  every: 400
eval:
  samples: 96 # scoring shares the cores with training
