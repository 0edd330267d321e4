# DeepGaitV2-P3D with its authors' recipe for OU-MVLP.
base: deepgaitv2-casiab
steps: 120000
model:
  classes: 5153
split:
  dataset: ou-mvlp
batch:
  subjects: 32
  sequences: 8
optimizer:
  milestones: [60000, 80000, 100000]
