# GaitBase with its authors' recipe for OU-MVLP.
base: gaitbase-casiab
steps: 120000
model:
  classes: 5153
split:
  dataset: ou-mvlp
batch:
  subjects: 32
  sequences: 8
augment:
  rotate: 0
  erase: 0
optimizer:
  milestones: [60000, 80000, 100000]
