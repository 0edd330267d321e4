# GaitBase with its authors' recipe for Gait3D.
base: gaitbase-casiab
model:
  classes: 3000
split:
  dataset: gait3d
batch:
  subjects: 32
  sequences: 4
  fewest_frames: 10
  frames: 50
augment:
  perspective: 0.2
  flip: 0.2
  rotate: 0.2
  erase: 0
