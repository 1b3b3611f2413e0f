# ResNet-50 at ImageNet's size, 25.6M: much compute for each byte of gradient.
name: resnet-50
family: resnet
stages: [3, 4, 6, 3]
width: 64
image_size: 224
classes: 1000
