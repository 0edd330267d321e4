# A GaitPart as narrow as casiab-small-paper, for a CPU. docs/ablations.md says how its recipe was chosen.
base: casiab-small-paper
model:
  architecture: gaitpart
  local_bands: [4]
