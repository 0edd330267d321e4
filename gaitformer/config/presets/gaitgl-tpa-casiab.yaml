# TPA in place of GaitGL's maximum over time (Tables 4 and 10).
base: gaitgl-casiab
model:
  temporal: tam
