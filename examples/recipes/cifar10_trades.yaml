# TRADES with weight perturbation and averaged weights, from scratch. To mix in more images:
#   fw-plugins train --config examples/recipes/cifar10_trades.yaml --extra-data generated.npz
model: examples/recipes/networks.py:cifar10_resnet18
data: cifar10
augment: crop-flip
eps: 8/255
eps_ramp: 2
objective: trades
weight_perturbation: 0.005
average: 0.999
epochs: 100
lr: 0.1
schedule: cosine
out: runs/cifar10-trades
