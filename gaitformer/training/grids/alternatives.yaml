# Table 8
full: {}
cross-entropy: {loss.classifier: cross-entropy}
sinusoidal: {model.position: sinusoidal}
