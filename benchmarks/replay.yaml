# A link's curve, and training without and over it. The true run lies between those on one rank.
study: {repeats: 1}
parts:
  - {program: allreduce, sizes: {min: 256K, max: 2M}, study: {ranks: [2]}}
  - {program: train, study: {ranks: [1, 2]}}
  - {program: train, train: {breakdown: true}, study: {ranks: [1]}}
