# DeepGaitV2-P3D with its authors' recipe for GREW, and the deeper network.
base: deepgaitv2-gait3d
steps: 180000
model:
  classes: 20000
split:
  dataset: grew
optimizer:
  milestones: [80000, 120000, 150000]
