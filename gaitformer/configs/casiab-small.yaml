steps: 2000
model:
  stages: [[24], [32, 64]]
  stem_stride: 2
  bands: [16]
  heads: 4
  blocks: 2
  ffn_width: 128
  embedding_dim: 64
batch:
  subjects: 8
  sequences: 4
  frames: 4
optimizer:
  lr: 0.004
  warmup: 0.05
  weight_decay: 0.05
