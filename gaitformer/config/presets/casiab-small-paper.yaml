# The paper's design and optimiser in a narrow model for a CPU. Up to release 0.3.0, this was casiab-small.
steps: 4000
log_every: 100
model:
  stages: [[24], [32, 96]]
  stem_stride: 2
  bands: [16]
  heads: 8
  blocks: 2
  ffn_width: 192
  embedding_dim: 128
batch:
  subjects: 8
  sequences: 4
  frames: 8
loss:
  arcface_weight: 0.3
  arcface_scale: 8
  arcface_margin: 0.1
optimizer:
  lr: 0.006
  warmup: 0.05
  weight_decay: 0.2
