# 1.01B. Weights, gradients and Adam's state take 16 GB unless they are sharded.
name: gpt-1b
family: gpt
layers: 18
width: 2048
heads: 16
context: 1024
vocabulary: 50304
