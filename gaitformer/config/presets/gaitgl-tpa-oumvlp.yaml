# TPA in place of GaitGL's maximum over time (Tables 4 and 10).
base: gaitgl-oumvlp
model:
  temporal: tam
