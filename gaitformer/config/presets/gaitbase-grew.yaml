# GaitBase with its authors' recipe for GREW.
base: gaitbase-gait3d
steps: 180000
model:
  classes: 20000
split:
  dataset: grew
batch:
  fewest_frames: 20
  frames: 40
optimizer:
  milestones: [80000, 120000, 150000]
