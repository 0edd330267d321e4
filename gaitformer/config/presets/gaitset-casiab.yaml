# GaitSet at its CASIA-B size. docs/baselines.md says what is its authors' in this recipe, and what is ours.
test_frames: 0
model:
  architecture: gaitset
  stages: [[32, 32], [64, 64], [128, 128]]
optimizer:
  lr: 0.0001
  final_lr: 0.00001
  warmup: 0
  weight_decay: 0
