# ResNet-18 on CIFAR-10 at 8/255, built for speed on one GPU. The goal is 50% robust accuracy
# within five minutes on an H100. It has not been run on a GPU, so neither figure is known.
#   fw-plugins train --config examples/recipes/record_cifar10.yaml
# The data and its augmentation stay on the device.
model: examples/recipes/networks.py:cifar10_resnet18
data: cifar10
augment: crop-flip
eps: 8/255
precision: bf16
channels_last: true
epochs: 60
batch_size: 512
lr: 0.2
weight_decay: 1e-3
lr_warmup: 3
schedule: cosine
average: 0.995
validation: 512
test_samples: 10000
out: runs/record-cifar10
