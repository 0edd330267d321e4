# The paper's size and batch with casiab-small's recipe. It needs a GPU, and its rate and length are not tuned.
base: casiab
steps: 40000
test_frames: 0
model:
  motion_gap: 2
  head: unit
batch:
  sampler: balanced
loss:
  arcface_weight: 0.3
  arcface_scale: 8
  arcface_margin: 0.1
optimizer:
  algorithm: muon
  lr: 0.002
  warmup: 0.05
  weight_decay: 0.3
