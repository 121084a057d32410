from .finetuning import parameter_groups as parameter_groups
from .trainer import AdversarialTrainer as AdversarialTrainer
