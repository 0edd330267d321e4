# TPA in place of GaitBase's maximum over time.
base: gaitbase-casiab
model:
  temporal: tam
  ffn_width: 1024
