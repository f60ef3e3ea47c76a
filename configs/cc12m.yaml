# The paper's model, pretrained on CC12M and scored zero-shot on COCO. These are the defaults of every setting.
train:
  steps: 642688 # 30 epochs of the mirrors' 10,968,539 samples
  batch_size: 512
