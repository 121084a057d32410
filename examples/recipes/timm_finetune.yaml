# A pretrained timm model, with a new head for your classes:
#   fw-plugins train --config examples/recipes/timm_finetune.yaml --data FOLDER
model: timm:resnet18.a1_in1k
augment: crop-flip
eps: 4/255
epochs: 10
batch_size: 64
optimizer: adamw
lr: 3e-4
schedule: cosine
out: runs/timm-finetune
