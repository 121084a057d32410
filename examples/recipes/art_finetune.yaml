# For AdversarialTrainerFWAdapt.from_config. The classifier brings the model, and fit() the data.
eps: 4/255
nb_epochs: 2
eps_ramp: 1  # a radius that follows the model would not reach eps in so short a run
batch_size: 32
optimizer: adamw
lr: 1e-3
schedule: cosine
