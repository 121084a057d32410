# Tsiligkaridis and Roberts' CIFAR-10 run at 16/255, with Adapt-E 10-2-0.91.
# It starts from the weights that cifar10_standard.yaml leaves.
model: examples/recipes/networks.py:cifar10_resnet18
weights: runs/cifar10-standard/last.pt
data: cifar10
augment: crop-flip
eps: 16/255
budget: adapt-e
steps: 10
low_steps: 2
threshold: 0.91
epochs: 30
batch_size: 128
optimizer: sgd
lr: 0.1
milestones: [15]
out: runs/cifar10-resnet18-16
