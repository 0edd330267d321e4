# A GaitPart as narrow as casiab-small, for a CPU. docs/ablations.md says how its recipe was chosen.
base: casiab-small
model:
  architecture: gaitpart
  local_bands: [4]
