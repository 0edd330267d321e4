# Not in the paper, which takes a gait cycle as 30 frames
period-20: {model.period: 20}
period-24: {model.period: 24}
period-30: {model.period: 30}
period-36: {model.period: 36}
