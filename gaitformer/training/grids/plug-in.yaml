# Table 4, for a config of GaitPart or GaitGL
baseline: {}
with-tpa: {model.temporal: tam}
