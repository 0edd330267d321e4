# A narrow model with our recipe, for a CPU. docs/accuracy.md says what each choice adds.
steps: 13000
precision: fastest
test_frames: 0
log_every: 100
model:
  stages: [[32], [64, 64, 128]]
  stem_stride: 2
  last_kernel: 1
  motion_gap: 2
  bands: [16]
  heads: 8
  blocks: 1
  ffn_width: 256
  head: unit
  embedding_dim: 128
batch:
  subjects: 8
  sequences: 4
  frames: 8
  sampler: balanced
loss:
  arcface_weight: 0.3
  arcface_scale: 8
  arcface_margin: 0.1
optimizer:
  algorithm: muon
  lr: 0.005
  warmup: 0.05
  weight_decay: 0.3
