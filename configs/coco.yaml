# The paper's model on COCO 2014. The paper gives no schedule.
train:
  steps: 161000 # 1,000 epochs of 82,783 pictures
  batch_size: 512
checkpoint:
  every: 2500
