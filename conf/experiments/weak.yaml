# Each rank keeps its batch, so the global batch grows with the ranks.
program: train
