# One GPU, minutes, and a few thousand images of your own: the `demo` recipe at 256 px.
base: demo
model:
  size: 256
  width: 32
towers:
  dino: {size: 224, layers: [2, 6, 10]} # deeper taps start slower, and go further
  resnet: {size: 256}
train:
  steps: 2000
  batch_size: 64
  group_size: 8
  calibration: 2048
  log_every: 20
checkpoint:
  every: 500
eval:
  samples: 2000
  dino: {size: 224}
