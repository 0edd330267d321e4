# GLN's first phase. docs/baselines.md says what is a guess, and what is ours in this recipe.
base: gaitset-casiab
model:
  architecture: gln
