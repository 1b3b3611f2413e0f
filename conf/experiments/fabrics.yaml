# Weak scaling and a size sweep on every fabric that is there.
study:
  fabrics: [nvlink, pcie, infiniband, ethernet]
parts:
  - program: train
  - program: collectives
