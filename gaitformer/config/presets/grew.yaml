# The paper's model and recipe for GREW (section 4.2). It gives no batch for GREW, so this is OU-MVLP's.
model:
  classes: 20000
split:
  dataset: grew
batch:
  subjects: 32
  sequences: 8
