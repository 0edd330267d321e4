# casiab-small for a smaller data set of your own: shorter, and 4 training subjects are enough.
base: casiab-small
steps: 4000
batch:
  subjects: 4
  sequences: 8
