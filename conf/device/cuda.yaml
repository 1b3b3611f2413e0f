# @package _global_
# The defaults that differ on a GPU, where gpt-tiny would time kernel launches and little else.
defaults:
  - override /model: gpt-small

device: cuda
sizes:
  max: 8G
sampling:
  interval: 0.01
train:
  steps: 50
  warmup_steps: 10
  learning_rate: 0.0003
