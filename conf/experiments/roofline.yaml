# One device's ceilings, and where a training step on that device stands under them.
study:
  ranks: [1]
  repeats: 1
parts:
  - program: roofline
  - program: train
