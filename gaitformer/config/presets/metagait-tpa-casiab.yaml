# TPA in place of MetaGait's maximum over time (Table 10).
base: metagait-casiab
model:
  temporal: tam
