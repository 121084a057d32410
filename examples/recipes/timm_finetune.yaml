# Hardens a pretrained timm model, which gets a new head if your classes need one:
#   fw-plugins train --config examples/recipes/timm_finetune.yaml --data FOLDER
# The warm-up and the decay by layer keep what the model knows. The rate suits timm's ResNets:
# for a vision transformer, start from --lr 2e-5.
model: timm:resnet18.a1_in1k
augment: crop-flip
eps: 2/255
steps: 3
epochs: 10
batch_size: 16
optimizer: adamw
lr: 3e-3
head_lr: 3e-3
layer_decay: 0.9
lr_warmup: 1
max_grad_norm: 1
schedule: cosine
out: runs/timm-finetune
