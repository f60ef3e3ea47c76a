# The paper's model on CUB's birds. The paper gives no schedule.
train:
  steps: 138000 # 1,000 epochs of 8,855 pictures
  batch_size: 64
checkpoint:
  every: 2500
