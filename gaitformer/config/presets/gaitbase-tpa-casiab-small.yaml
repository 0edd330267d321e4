# TPA in place of the narrow GaitBase's maximum over time.
base: gaitbase-casiab-small
model:
  temporal: tam
  blocks: 2
  ffn_width: 256
