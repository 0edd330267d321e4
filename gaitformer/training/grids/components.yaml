# Table 7
full: {}
without-afpe: {model.position: none}
without-tam: {model.temporal: decoder, model.position: afpe}
vanilla-decoder: {model.temporal: decoder}
max-pooling: {model.temporal: max}
