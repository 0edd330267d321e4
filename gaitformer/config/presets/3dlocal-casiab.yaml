# 3DLocal. docs/baselines.md says what is a guess, and what is ours in this recipe.
base: gaitset-casiab
model:
  architecture: 3dlocal
  bands: [16]
batch:
  span: 30
