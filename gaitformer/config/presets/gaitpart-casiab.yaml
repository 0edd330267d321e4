# GaitPart at its CASIA-B size. docs/baselines.md says what is its authors' in this recipe, and what is ours.
test_frames: 0
model:
  architecture: gaitpart
  stages: [[32, 32], [64, 64], [128, 128]]
  local_bands: [4, 8]
  bands: [16]
  ffn_width: 256
  embedding_dim: 128
batch:
  span: 40
optimizer:
  lr: 0.0001
  final_lr: 0.00001
  warmup: 0
  weight_decay: 0
