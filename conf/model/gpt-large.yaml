# GPT-2 large, 774M, with gpt-small's padded vocabulary.
name: gpt-large
family: gpt
layers: 36
width: 1280
heads: 20
context: 1024
vocabulary: 50304
