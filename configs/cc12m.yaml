# The paper's model, pretrained on CC12M and scored zero-shot on COCO (its Table 2). Only the metrics are not defaults.
train:
  steps: 642688 # 30 epochs of the mirrors' 10,968,539 samples
  batch_size: 512
eval:
  metrics: [fid, kid, inception_score, fd_dinov2, precision, recall, diversity, clip_score, r_precision]
