# GEINet. docs/baselines.md says what is a guess, and what is ours in this recipe.
test_frames: 0
model:
  architecture: geinet
loss:
  triplet_weight: 0
  arcface_weight: 1  # of its cross-entropy
  label_smoothing: 0
optimizer:
  lr: 0.0001
  final_lr: 0.00001
  warmup: 0
  weight_decay: 0
