# GPT-2 small, 124M. The vocabulary of 50,257 is padded to a multiple of 64 for tensor cores.
name: gpt-small
family: gpt
layers: 12
width: 768
heads: 12
context: 1024
vocabulary: 50304
