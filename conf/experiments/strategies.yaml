# Sharding saves memory and sends more. On one node hsdp is fsdp, unless train.shard_ranks is set.
program: train
train:
  breakdown: true
axes:
  strategy: [ddp, zero1, fsdp, hsdp]
