# Table 6
blocks-4: {model.blocks: 4}
blocks-5: {model.blocks: 5}
blocks-6: {model.blocks: 6}
blocks-7: {model.blocks: 7}
