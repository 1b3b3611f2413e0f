# @package _global_
# A run composes its settings again, with device=cpu or device=cuda, once it knows which it has.
device: auto
