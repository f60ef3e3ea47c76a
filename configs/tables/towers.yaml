# The paper's greedy search (its Figure 6): each round adds the tower that scores best, until none helps.
base: coco
weights: [1, 0.001, 0.001] # of the tower that each round adds; the paper gives the first two
towers:
  clip: {} # as in the base
  dino: {}
  vgg: {name: vgg16.tv_in1k}
  swin: {name: swin_tiny_patch4_window7_224.ms_in1k}
