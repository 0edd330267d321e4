# GaitGL at the size that Tables 5 and 10 count.
base: gaitgl-casiab
model:
  stages: [[32, 32], [64, 64], [128, 128, 256, 256]]
  local_bands: [2, 2]
  ffn_width: 512
  embedding_dim: 256
  classes: 5153
split:
  dataset: ou-mvlp
batch:
  subjects: 32
  sequences: 8
