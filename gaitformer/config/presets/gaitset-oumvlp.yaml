# GaitSet at the size that Table 5 counts.
base: gaitset-casiab
model:
  stages: [[64, 64], [128, 128], [256, 256]]
  classes: 5153
split:
  dataset: ou-mvlp
batch:
  subjects: 32
  sequences: 8
