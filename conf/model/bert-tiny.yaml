# For CPUs.
name: bert-tiny
family: bert
layers: 2
width: 128
heads: 2
context: 64
vocabulary: 256
