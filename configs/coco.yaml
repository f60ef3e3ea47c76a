# The paper's model on COCO 2014. The paper gives no schedule.
train:
  steps: 161000 # 1,000 epochs of 82,783 images
  batch_size: 512
checkpoint:
  every: 2500
eval:
  protocol: galip # as the paper's Table 1 probably is
  metrics: [fid, fd_dinov2, clip_score]
