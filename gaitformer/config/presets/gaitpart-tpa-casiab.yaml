# TPA in place of GaitPart's micro-motion capture (Tables 4 and 10).
base: gaitpart-casiab
model:
  temporal: tam
