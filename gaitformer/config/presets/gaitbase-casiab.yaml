# GaitBase with its authors' recipe for CASIA-B. docs/baselines.md says where ours differs.
steps: 60000
test_frames: 0
test_limit: 720
model:
  architecture: gaitbase
  bands: [16]
batch:
  sampler: random
augment:
  rotate: 0.3
  erase: 0.3
loss:  # without a margin, ArcFace is cross-entropy on scaled cosines
  arcface_weight: 1
  arcface_scale: 16
  arcface_margin: 0
optimizer:
  algorithm: sgd
  schedule: stepped
  lr: 0.1
  milestones: [20000, 40000, 50000]
