# The paper's model and recipe for OU-MVLP (section 4.2): the size that its Table 5 counts.
model:
  classes: 5153
split:
  dataset: ou-mvlp
batch:
  subjects: 32
  sequences: 8
