# DeepGaitV2-P3D with its authors' recipe for Gait3D, and the deeper network.
base: deepgaitv2-casiab
model:
  stages: [[64], [128, 128, 128, 128], [256, 256, 256, 256], [512]]
  classes: 3000
split:
  dataset: gait3d
batch:
  subjects: 32
  sequences: 4
