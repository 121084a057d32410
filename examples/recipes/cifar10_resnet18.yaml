# Tsiligkaridis and Roberts' CIFAR-10 run, with Adapt-E 10-3-0.92. From the top of a clone:
#   fw-plugins train --config examples/recipes/cifar10_standard.yaml
#   fw-plugins train --config examples/recipes/cifar10_resnet18.yaml
model: examples/recipes/networks.py:cifar10_resnet18
weights: runs/cifar10-standard/last.pt
data: cifar10
augment: crop-flip
eps: 8/255
budget: adapt-e
steps: 10
low_steps: 3
threshold: 0.92
epochs: 30
batch_size: 128
optimizer: sgd
lr: 0.1
milestones: [15]
out: runs/cifar10-resnet18
