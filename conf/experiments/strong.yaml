# The global batch stays, so each rank's share shrinks.
program: train
train:
  global_batch_size: 32
