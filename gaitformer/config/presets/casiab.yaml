# The paper's model and recipe for CASIA-B (section 4.2). These are the defaults of schema.py.
steps: 100000
batch:
  subjects: 8
  sequences: 16
