# For CPUs.
name: resnet-small
family: resnet
stages: [1, 1, 1, 1]
width: 16
image_size: 64
classes: 10
