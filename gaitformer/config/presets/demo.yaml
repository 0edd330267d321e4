# For the synthetic walkers that `gaitformer demo` renders.
steps: 1000
test_frames: 16
log_every: 100
model:
  stages: [[16], [32], [32, 48]]
  stem_stride: 2
  bands: [8]
  heads: 4
  blocks: 2
  ffn_width: 96
  embedding_dim: 48
split:
  dataset: casia-b
  train: 001-048
  test: 049-068
batch:
  subjects: 8
  sequences: 4
  frames: 6
optimizer:
  lr: 0.004
  warmup: 0.05
  weight_decay: 0.05
