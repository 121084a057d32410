# The standard model from which cifar10_resnet18.yaml starts. The paper gives no recipe for it.
model: examples/recipes/networks.py:cifar10_resnet18
data: cifar10
augment: crop-flip
eps: 0
epochs: 30
lr: 0.1
schedule: cosine
out: runs/cifar10-standard
