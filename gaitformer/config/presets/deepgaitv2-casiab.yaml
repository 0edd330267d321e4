# DeepGaitV2-P3D with its authors' recipe for CASIA-B. docs/baselines.md says where ours differs.
base: gaitbase-casiab
model:
  architecture: deepgaitv2
batch:
  sampler: window
augment:
  perspective: 0.2
  flip: 0.2
  rotate: 0.2
  erase: 0
