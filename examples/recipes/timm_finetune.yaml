# Hardens a pretrained timm model, which gets a new head if your classes need one:
#   fw-plugins train --config examples/recipes/timm_finetune.yaml --data FOLDER
# The low rate and the warm-up keep what the model knows. Only the head learns fast.
model: timm:resnet18.a1_in1k
augment: crop-flip
eps: 2/255
epochs: 10
batch_size: 32
optimizer: adamw
lr: 1e-4
head_lr: 1e-3
layer_decay: 0.9
lr_warmup: 1
max_grad_norm: 1
schedule: cosine
out: runs/timm-finetune
