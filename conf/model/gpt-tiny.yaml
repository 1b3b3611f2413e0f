# For CPUs.
name: gpt-tiny
family: gpt
layers: 2
width: 128
heads: 4
context: 64
vocabulary: 256
