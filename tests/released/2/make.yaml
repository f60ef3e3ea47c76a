# The smallest run, with which this folder was made. Nothing in the folder may ever be made again or changed.
base: tiny
model: {width: 1, noise_dim: 4}
towers:
  clip: {layers: [1]}
  dino: {layers: [1]}
heads: {width: 2, assessor_width: 2, assessor_kernel: 1, kernel: 1}
train: {steps: 2, batch_size: 4, group_size: 2}
