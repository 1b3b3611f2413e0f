# 67 MB of gradients and next to no compute to hide them behind: the worst case for a fabric.
name: mlp-wide
family: mlp
layers: 4
width: 2048
classes: 16
