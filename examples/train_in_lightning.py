"""Adversarial training in a Lightning module: `perturb` attacks, and Lightning updates."""

import lightning
import torch
from digits import network, test_set, train_set
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins


class RobustClassifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.attacker = fw_plugins.AdversarialTrainer(model, eps=0.1)

    def on_train_epoch_start(self):
        self.attacker.begin_epoch(self.trainer.num_training_batches)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.model(self.attacker.perturb(x, y)), y)

    def on_train_epoch_end(self):
        print(self.attacker.end_epoch())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["attacker"] = self.attacker.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.attacker.load_state_dict(checkpoint["attacker"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


module = RobustClassifier(network())
loader = DataLoader(TensorDataset(*train_set()), 128, shuffle=True)
lightning.Trainer(max_epochs=4, default_root_dir="runs/lightning").fit(module, loader)
print(fw_plugins.evaluate(module.model, test_set(), eps=0.1, effort="quick"))
