# MetaGait as released, with GaitGL's recipe.
base: gaitgl-casiab
model:
  architecture: metagait
