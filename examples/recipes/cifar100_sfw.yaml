# The SFW paper's section 3.3: ResNet-18 inside an L2 ball, with no attack.
# Every 40 epochs the learning rate halves and the batch grows fourfold, from 8 to 2048.
model: examples/recipes/networks.py:cifar100_resnet18
data: cifar100
augment: crop-flip
eps: 0
optimizer: sfw
weight_norm: L2
radius: 300
momentum: 0.9
lr: 0.1
milestones: [40, 80, 120, 160]
decay: 0.5
batch_size: 8
batch_growth: 4
growth_every: 40
epochs: 200
out: runs/cifar100-sfw
