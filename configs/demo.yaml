# The `flowers` recipe, made narrower and shorter: the real towers on two CPU cores, in minutes.
base: flowers
model:
  width: 24
train:
  steps: 800
  decay: cosine # these four are the defaults: no decay
  decay_start: 0
  decay_steps: 0
  decay_to: 0
  calibration: 512
  log_every: 10
checkpoint:
  every: 400
eval:
  samples: 96 # scoring shares the cores with training
