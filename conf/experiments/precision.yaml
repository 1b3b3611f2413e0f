# Mixed precision shortens compute and not the gradients' journey: throughput rises, and
# efficiency falls.
program: train
axes:
  precision: [fp32, tf32, bf16, fp16]
