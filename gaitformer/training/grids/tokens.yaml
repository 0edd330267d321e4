# Not in the paper, which can be read either way: one token a part, or several
tokens-1: {model.tokens: 1}
tokens-2: {model.tokens: 2}
tokens-4: {model.tokens: 4}
