# MetaGait at the size that fits Table 10, with GaitGL's recipe. No such network was released.
base: gaitgl-oumvlp
model:
  architecture: metagait
