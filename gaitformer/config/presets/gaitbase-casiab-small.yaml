# A narrow GaitBase that trains in under 10 minutes on one CPU core.
base: gaitbase-casiab
steps: 1500
test_frames: 30
log_every: 100
model:
  stages: [[16], [32], [64], [128]]
  stem_stride: 2
  bands: [8]
  embedding_dim: 128
batch:
  sequences: 4
  frames: 8
optimizer:
  milestones: [1000, 1350]
