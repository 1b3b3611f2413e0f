# A rank for each slice and whole GPU that one node grants, each training by itself.
program: mig
train:
  batch_size: 2  # the smallest slices have 5 GB
