# Figure 7: AFPE's number of Fourier components, T_d
td-1: {model.components: 1}
td-2: {model.components: 2}
td-3: {model.components: 3}
td-5: {model.components: 5}
td-10: {model.components: 10}
td-15: {model.components: 15}
td-30: {model.components: 30}
