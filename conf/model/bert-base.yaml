# BERT-base, 110M. The vocabulary of 30,522 is padded to a multiple of 64 for tensor cores.
name: bert-base
family: bert
layers: 12
width: 768
heads: 12
context: 512
vocabulary: 30528
