# GPT-2 medium, 355M, with gpt-small's padded vocabulary.
name: gpt-medium
family: gpt
layers: 24
width: 1024
heads: 16
context: 1024
vocabulary: 50304
