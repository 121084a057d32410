# A pre-activation ResNet-18 on CIFAR-10 at 8/255, built for speed on one GPU. docs/gpu.md has the
# measurements that chose these settings. The recipe itself has not been timed on a GPU.
#   fw-plugins train --config examples/recipes/record_cifar10.yaml
# The data and its augmentation stay on the device.
model: examples/recipes/networks.py:preactivation_resnet18
data: cifar10
augment: crop-flip
eps: 8/255
precision: bf16
channels_last: true
compile: true
epochs: 30
batch_size: 500
spectral_lr: 0.006
lr: 0.4
weight_decay: 5e-4
label_smoothing: 0.3
lr_warmup: 4.5
schedule: linear
average: 0.995
validation: 500
test_samples: 10000
out: runs/record-cifar10
