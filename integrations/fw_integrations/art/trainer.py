"""FW-AT-Adapt as an ART trainer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from art.defences.trainer.trainer import Trainer
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from fw_integrations.art.base import threat_of
from fw_integrations.art.estimators import as_module, preprocess_for_fit
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.data import unpack
from fw_plugins.problem.checks import require_count
from fw_plugins.problem.devices import Precision
from fw_plugins.problem.isolation import new_seed
from fw_plugins.problem.threat import Numbers
from fw_plugins.runs import ranks
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.settings.reading import Config, read_settings
from fw_plugins.settings.recipe import Recipe
from fw_plugins.training import recipes
from fw_plugins.training.attack import TrainingAttack, class_shares
from fw_plugins.training.budgets import Budget
from fw_plugins.training.history import Epoch
from fw_plugins.training.trainer import AdversarialTrainer


class AdversarialTrainerFWAdapt(Trainer):  # type: ignore[misc]
    """Trains a ``PyTorchClassifier`` with its own loss, optimizer, preprocessing and clip values.

    After ``fit``, ``history`` holds each epoch's record, and ``best_weights`` the state dict of
    the epoch that did best on ``validation_data``. Given ``out``, a stopped run resumes from there.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        eps: Numbers = 8 / 255,
        norm: float | str = np.inf,
        budget: Budget | str = "adapt-e",
        *,
        precision: Precision = "model",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        out: str | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(classifier, PyTorchClassifier):
            raise InputTypeError(
                f"The classifier is a {type(classifier).__name__}, but this trainer needs a "
                "PyTorchClassifier. For others, give StochasticFrankWolfe to AdversarialTrainer."
            )
        super().__init__(classifier)
        self.eps, self.norm, self.budget, self.precision = eps, norm, budget, precision
        self.accumulate, self.max_grad_norm, self.verbose = accumulate, max_grad_norm, verbose
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] | None = None
        self.recipe, self.optimizer = Recipe(out=out), None
        self._core(None, None)  # bad settings fail here, not at the first batch

    @classmethod
    def from_config(
        cls, classifier: PyTorchClassifier, config: Config
    ) -> "AdversarialTrainerFWAdapt":
        """``config`` is a YAML file or a mapping, with the keys of ``Recipe``."""
        recipe = read_settings(Recipe, config)
        trainer = cls(classifier, **recipes.trainer_settings(recipe))
        trainer.recipe = recipe
        options = recipes.given(recipe, recipes.OPTIMIZER_KEYS)
        if recipe.optimizer is not None or (options and classifier.optimizer is None):
            trainer.optimizer = recipes.optimizer_of(recipe, classifier.model)  # type: ignore[assignment]
        elif options:
            raise InputError(
                f"The config sets {', '.join(options)}, but the classifier has its own optimizer. "
                "Set it there, or name one in the config, such as optimizer: sgd."
            )
        return trainer

    def get_classifier(self) -> PyTorchClassifier:
        return self.classifier

    def fit(
        self,
        x: Any,
        y: Any,
        validation_data: Any = None,
        batch_size: int | None = None,
        nb_epochs: int | None = None,
        scheduler: Any = None,
    ) -> None:
        """``batch_size`` is 128 and ``nb_epochs`` 20, unless the config says otherwise."""
        x, y = unpack((np.asarray(x), np.asarray(y)))
        recipe = self._recipe(batch_size=batch_size, epochs=nb_epochs)
        seed = ranks.gather(new_seed())[0] if recipe.out is None else 0
        loader = _Rows(x, y, recipes.sampler_of(recipe, x, seed))
        self._fit(loader, recipe, validation_data, scheduler, whole=(x, y))

    def fit_generator(
        self,
        generator: Any,
        validation_data: Any = None,
        nb_epochs: int | None = None,
        scheduler: Any = None,
    ) -> None:
        if isinstance(validation_data, int):  # ART's other trainers differ on this position
            validation_data, nb_epochs = None, validation_data
        if generator.size is None:
            raise InputError("The generator has no size, so no epoch would end. Give it one.")
        self._fit(_Generated(generator), self._recipe(epochs=nb_epochs), validation_data, scheduler)

    def _recipe(self, **chosen: Any) -> Recipe:
        recipe = replace(self.recipe, **{k: v for k, v in chosen.items() if v is not None})
        require_count("nb_epochs", recipe.epochs)
        return recipe

    def _core(self, optimizer: Any, scheduler: Any) -> "_ClassifierTrainer":
        names = ("budget", "precision", "accumulate", "max_grad_norm")
        settings = {name: getattr(self, name) for name in names}
        threat = threat_of(self.classifier, self.norm, self.eps)
        return _ClassifierTrainer(
            self.classifier, optimizer, scheduler=scheduler, **threat, **settings
        )

    def _fit(
        self,
        loader: Iterable[Any],
        recipe: Recipe,
        validation: Any,
        scheduler: Any,
        whole: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        optimizer = self.optimizer or self.classifier.optimizer
        if optimizer is None:
            raise InputError("The classifier has no optimizer. Build it with one.")
        core = self._core(optimizer, scheduler or recipes.scheduler_of(recipe, optimizer))
        identity = recipes.identity_of(recipe)
        if whole is not None and recipe.out is not None:
            identity["data"] = Digest.of(whole)
        if whole is not None:
            core.attack_for(*(part[:2] for part in whole)).check(*whole)
        if isinstance(validation, list | tuple):
            validation = tuple(map(np.asarray, validation))
        try:
            core.fit(
                loader,
                recipe.epochs,
                validation=validation,
                out=recipe.out,
                progress=self.verbose,
                identity=identity,
            )
        finally:
            self.history, self.best_weights = core.history, core.best_weights


class _ClassifierTrainer(AdversarialTrainer):
    """The attack meets the preprocessing for ``predict``, and the update that for ``fit``."""

    def __init__(self, classifier: PyTorchClassifier, optimizer: Any, **settings: Any) -> None:
        super().__init__(classifier.model, optimizer, **settings)
        self.classifier = classifier

    def predictor(self) -> nn.Module:
        return as_module(self.classifier)

    def _loss(self, attack: TrainingAttack, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        x, shares = preprocess_for_fit(
            self.classifier, x, class_shares(y, attack.classifier.classes)
        )
        reader, loss = attack.classifier.through(model), self.classifier.loss
        with reader.lowered(attack.precision), reader.autocast():
            output: Any = reader.output(x)
        output = output[-1] if isinstance(output, list) else output
        if isinstance(output, Tensor):
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            if output.shape[1:] in ((), (1,)):  # one score: that of class 1
                return torch.as_tensor(loss(output, shares[:, 1].view_as(output).to(output)))
        return torch.as_tensor(loss(output, self.classifier.reduce_labels(shares)))


@dataclass(frozen=True)
class _Rows:
    x: Tensor
    y: Tensor
    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.x[rows], self.y[rows]) for rows in self.batch_sampler)


@dataclass(frozen=True)
class _Generated:
    source: Any

    def __len__(self) -> int:
        return int(-(-self.source.size // self.source.batch_size))

    def __iter__(self) -> Iterator[Any]:
        return islice(iter(self.source.get_batch, None), len(self))
