# GaitGL at its CASIA-B size. docs/baselines.md says what is its authors' in this recipe, and what is ours.
test_frames: 0
model:
  architecture: gaitgl
  stages: [[32], [64], [128, 128]]
  local_bands: [8, 8]
  bands: [64]
  ffn_width: 256
  embedding_dim: 128
batch:
  sequences: 8
  span: 30
loss:
  arcface_weight: 1  # of its cross-entropy
  label_smoothing: 0
optimizer:
  lr: 0.0001
  final_lr: 0.00001
  warmup: 0
  weight_decay: 0
