"""FW-AT-Adapt as an ART trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from art.defences.trainer.trainer import Trainer
from art.estimators.classification import PyTorchClassifier
from art.estimators.regression.pytorch import PyTorchRegressor
from torch import Tensor, nn

from fw_integrations.art.base import check_eps_step, threat_of
from fw_integrations.art.estimators import as_module, preprocess_for_fit
from fw_integrations.signatures import mistakable, verbosity
from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.core.devices import Precision
from fw_plugins.data.batches import unpack
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import new_seed, seeded
from fw_plugins.problem.threat import Numbers
from fw_plugins.runs.identity import Digest
from fw_plugins.settings.reading import Config, read_mapping, read_settings
from fw_plugins.settings.values import arguments_of, number, settings_of, whole
from fw_plugins.sources.data import load_data
from fw_plugins.sources.models import imported
from fw_plugins.tasks import Task, task_of
from fw_plugins.training import recipes
from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.batches import Augment, TensorBatches
from fw_plugins.training.budgets import Budget, checked_budget, with_steps
from fw_plugins.training.callbacks import Callback
from fw_plugins.training.finetuning import parameter_groups
from fw_plugins.training.history import Epoch
from fw_plugins.training.keys import Recipe, TrainerKeys
from fw_plugins.training.losses import UserObjective, class_shares
from fw_plugins.training.settings import EpsRamp
from fw_plugins.training.trainer import AdversarialTrainer

# The keys of a config that only ART's own trainers know, with their readers.
ART_KEYS: dict[str, Callable[[Any], Any]] = {"eps_step": number, "num_random_init": whole}


# The threat's eps and norm are translated from ART's terms first.
PASSED_ON = sorted({*settings_of(TrainerKeys), "task", "objective", "callbacks"} - {"eps", "norm"})
SETTINGS = (
    *("nb_epochs", "batch_size", "eps", "eps_step", "max_iter", "num_random_init", "norm"),
    *("budget", *PASSED_ON, "extra_data", "extra_share", "out", "verbose", "optimizer"),
)


@dataclass(frozen=True)
class Generated:
    """A loader that takes one epoch's batches from an ART generator."""

    source: Any

    @property
    def underlying(self) -> Any:
        """The data behind the generator, by which a resumed run knows it."""
        if isinstance(self.source, NumpyDataGenerator):
            return self.source.x, self.source.y
        return self.source.iterator if isinstance(self.source, PyTorchDataGenerator) else self

    def __len__(self) -> int:
        return int(-(-self.source.size // self.source.batch_size))

    def __iter__(self) -> Iterator[Any]:
        return islice(iter(self.source.get_batch, None), len(self))


class ClassifierTrainer(AdversarialTrainer):
    """A trainer whose attack meets the preprocessing for ``predict``, and its update ``fit``'s."""

    def __init__(self, classifier: PyTorchClassifier, optimizer: Any, **settings: Any) -> None:
        is_plain = settings["objective"] == "ce" and task_of(settings["task"]).has_classes
        loss = classifier.loss if is_plain and not settings["label_smoothing"] else None
        super().__init__(classifier.model, optimizer, loss=loss, **settings)
        if self.augment != "none" and not classifier.channels_first:
            raise InputError("augment needs channels first. Omit it, and augment in a generator.")
        self.classifier = classifier

    @property
    def _has_foreign_loss(self) -> bool:
        is_torch = type(self.loss).__module__.startswith("torch.nn.") or self.loss is None
        return not is_torch or bool(self.classifier.preprocessing_defences)

    def predictor(self) -> nn.Module:
        return as_module(self.classifier, self.task)

    def _loss(
        self, attack: TrainingAttack, model: nn.Module, examples: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        if not self.task.has_classes:
            examples, y = preprocess_for_fit(self.classifier, examples, y)
            return super()._loss(attack, model, examples, x, y)
        shares = class_shares(y, attack.model.classes)
        # A random defence, such as mixup, must treat an example and its clean twin alike.
        seed = new_seed() if self.settings.reads_clean else None
        if self.settings.reads_clean:
            with seeded(seed, x.device):
                x = preprocess_for_fit(self.classifier, x, shares.clone())[0]
        with seeded(seed, x.device):
            examples, shares = preprocess_for_fit(self.classifier, examples, shares)
        if self.loss is None:
            return super()._loss(attack, model, examples, x, shares)
        reader, loss = attack.reader_of(model), self.classifier.loss
        with reader.training_pass(attack.precision), reader.autocast():
            output: Any = reader.output(examples)
        output = output[-1] if isinstance(output, list) else output
        if isinstance(output, Tensor):
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            if output.shape[1:] in ((), (1,)):  # one score: that of class 1
                return torch.as_tensor(loss(output, shares[:, 1].view_as(output).to(output)))
        return torch.as_tensor(loss(output, self.classifier.reduce_labels(shares)))


def _could_be_eps_and_norm(given: Mapping[str, Any]) -> bool:
    return given.get("batch_size", 1) in (1, 2)


def _extra_data(recipe: Recipe, classifier: PyTorchClassifier) -> Any:
    if recipe.extra_data is None:
        return None
    if not np.array_equal(np.unique(classifier.clip_values), (0, 1)):
        raise InputError(
            "The config's extra_data is read into the range 0 to 1, but the classifier has other "
            "clip_values. Remove the key, and set trainer.extra_data = (x, y)."
        )
    return load_data(recipe.extra_data, as_module(classifier), split="train")


class AdversarialTrainerFWAdapt(Trainer):  # type: ignore[misc]
    """An ART trainer that hardens a ``PyTorchClassifier`` with Frank-Wolfe attacks.

    It uses the classifier's own loss, optimizer, preprocessing and clip values, and takes the
    arguments of ``AdversarialTrainerMadryPGD`` in their order. Each argument is an attribute, which
    ``fit`` reads.

    Args:
        classifier: The classifier to train.
        nb_epochs: The number of epochs, where ``fit`` is given none.
        batch_size: The batch size, where ``fit`` is given none.
        eps: The radius, in the units of ``clip_values``: 8/255, or 8 for values up to 255.
        eps_step: Has no effect, since each step goes towards a vertex of the ball.
        max_iter: The budget's high step count.
        num_random_init: 0 or 1. Either way each batch is attacked once.
        task: What the model's output means, if it is not one class. Its own loss is then used.
            A ``PyTorchRegressor`` needs one.
        norm: The norm of ``eps``: ``np.inf``, 2 or 1.
        budget: How many attack steps each batch gets, as in ``AdversarialTrainer``.
        objective: ``"trades"`` or a function takes the place of the classifier's loss.
        average: The decay of a moving average of the weights.
        weight_perturbation: The radius of adversarial weight perturbation.
        eps_ramp: How the radius rises to ``eps``, as in ``AdversarialTrainer``.
        augment: ``"crop"`` or ``"crop-flip"``, for images with their channels first.
        extra_data: A Dataset or ``(x, y)``, from which random draws join each batch.
        extra_share: Their share of the joined batch.
        callbacks: Objects from ``fw_plugins.callbacks``.
        lr_warmup: The epochs over which the learning rate rises to the optimizer's.
        precision: ``"model"``, or ``"bf16"`` or ``"fp16"`` for mixed precision.
        accumulate: The number of batches per update.
        max_grad_norm: The length to which the gradient is clipped.
        label_smoothing: The share of each label that the update spreads over all classes. The
            update then lowers cross-entropy, in place of the classifier's loss.
        compile: Train the compiled model, where that agrees with the plain one.
        out: A folder for checkpoints, from which a stopped run resumes.
        verbose: Whether to show progress.

    Attributes:
        history: The record of each epoch of the last ``fit``.
        best_weights: The state dict of the epoch that did best on ``validation_data``.

    Raises:
        InputError: If a setting is wrong, or the classifier is no ``PyTorchClassifier``.
    """

    @mistakable("nb_epochs", "eps", _could_be_eps_and_norm)
    def __init__(
        self,
        classifier: PyTorchClassifier,
        nb_epochs: int | None = 20,
        batch_size: int | None = 128,
        eps: Numbers | None = None,
        eps_step: Numbers | None = None,
        max_iter: int | None = None,
        num_random_init: int = 0,
        *,
        task: Task | None = None,
        norm: float | str = np.inf,
        budget: Budget | str | None = None,
        objective: UserObjective = "ce",
        average: float | None = None,
        weight_perturbation: float | None = None,
        eps_ramp: EpsRamp = None,
        augment: Augment = "none",
        extra_data: Any = None,
        extra_share: float | None = None,
        callbacks: Sequence[Callback] = (),
        lr_warmup: float = 0,
        precision: Precision = "model",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        label_smoothing: float | None = None,
        compile: bool = False,
        out: str | None = None,
        verbose: bool = True,
    ) -> None:
        given = arguments_of(locals(), "classifier")
        is_regressor = isinstance(classifier, PyTorchRegressor)
        if is_regressor and task_of(task).has_classes:
            raise InputError("A regressor needs a task. Pass task=tasks.Regression(tolerance).")
        if not (is_regressor or isinstance(classifier, PyTorchClassifier)):
            raise InputTypeError(
                f"The classifier is a {type(classifier).__name__}, but this trainer needs a "
                "PyTorchClassifier. For any other, make examples with StochasticFrankWolfe's "
                "generate, add them to the training data, and fit the model again."
            )
        super().__init__(classifier)
        if eps is None:
            clip = classifier.clip_values
            given["eps"] = 8 if clip is not None and np.ptp(clip) in (255, 256) else 8 / 255
        for name, value in given.items():
            setattr(self, name, value)
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] | None = None
        self.optimizer: torch.optim.Optimizer | None = None
        self._config = Recipe()
        self._recipe()  # bad settings fail here, not at the first batch
        self._core(None, None)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a setting that ``fit`` would not read."""
        recipes.refuse_unread(name, SETTINGS)
        super().__setattr__(name, value)

    @classmethod
    def from_config(
        cls, classifier: PyTorchClassifier, config: Config, task: Task | None = None
    ) -> "AdversarialTrainerFWAdapt":
        """Build a trainer from a recipe.

        Args:
            classifier: The classifier to train. Its optimizer is used unless the config names one.
            config: A YAML file or a mapping, with the keys of ``fw-plugins train``'s recipes.
            task: What the model's output means, if it is not one class.

        Returns:
            The trainer.

        Raises:
            InputError: If a key is unknown, or its value is wrong.
        """
        keys = dict(read_mapping(config))
        settings = {
            name: read(keys.pop(name))
            for name, read in ART_KEYS.items()
            if keys.get(name) is not None
        }
        recipe = read_settings(
            Recipe, {key: value for key, value in keys.items() if key not in ART_KEYS}
        )
        settings |= recipes.trainer_settings(recipe, imported)
        settings |= {
            "extra_data": _extra_data(recipe, classifier),
            "extra_share": recipe.extra_share,
            "task": task,
        }
        trainer = cls(classifier, recipe.epochs, recipe.batch_size, out=recipe.out, **settings)
        trainer._config = recipe
        options = recipes.given(recipe, (*recipes.OPTIMIZER_KEYS, *recipes.RATE_KEYS))
        if recipe.optimizer is not None or (options and classifier.optimizer is None):
            trainer.optimizer = recipes.optimizer_of(recipe, classifier.model)
        elif options:
            raise InputError(
                f"The config sets {', '.join(options)}, but the classifier has its own optimizer. "
                "Set it there, or name one in the config, such as optimizer: sgd."
            )
        elif recipe.freeze or recipe.head_only:  # the classifier's optimizer skips frozen weights
            parameter_groups(classifier.model, 0, **recipes.given(recipe, recipes.FINETUNING_KEYS))
        return trainer

    def get_classifier(self) -> PyTorchClassifier:
        """Return the classifier, which ``fit`` trains in place."""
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
        """Train the classifier on arrays.

        Args:
            x: The inputs.
            y: Their labels, as indices or one-hot rows.
            validation_data: Held-out ``(x, y)``, which chooses the best epoch.
            batch_size: Takes the place of the trainer's own, for this call.
            nb_epochs: Takes the place of the trainer's own, for this call.
            scheduler: A learning rate scheduler on the classifier's optimizer.

        Raises:
            InputError: If the data is unfit, or ``out`` holds another run.
            DivergedError: If the loss or a weight becomes NaN or infinite.
        """
        if task_of(self.task).trains_without_labels:
            y = np.zeros(len(x))
        x, y = unpack((np.asarray(x), np.asarray(y)))
        recipe = self._recipe(nb_epochs, batch_size)
        seed = distributed.gather(new_seed())[0] if recipe.out is None else 0
        loader = TensorBatches(x, y, recipes.sampler_of(recipe, x, seed))
        self._fit(loader, recipe, validation_data, scheduler, whole=(x, y))

    def fit_generator(
        self,
        generator: Any,
        validation_data: Any = None,
        nb_epochs: int | None = None,
        scheduler: Any = None,
    ) -> None:
        """Train the classifier on the batches of an ART generator.

        Args:
            generator: A generator that knows its ``size``.
            validation_data: Held-out ``(x, y)``, which chooses the best epoch.
            nb_epochs: Takes the place of the trainer's own, for this call.
            scheduler: A learning rate scheduler on the classifier's optimizer.

        Raises:
            InputError: If the data is unfit, or ``out`` holds another run.
            DivergedError: If the loss or a weight becomes NaN or infinite.
        """
        if isinstance(validation_data, Integral):  # (generator, nb_epochs, scheduler), as in TRADES
            if nb_epochs is not None and (scheduler is not None or isinstance(nb_epochs, Integral)):
                raise InputTypeError("nb_epochs or scheduler is given twice. Pass them by name.")
            scheduler = nb_epochs if scheduler is None else scheduler
            nb_epochs, validation_data = validation_data, None  # type: ignore[assignment]
        if generator.size is None:
            raise InputError("The generator has no size, so no epoch would end. Give it one.")
        self._fit(Generated(generator), self._recipe(nb_epochs), validation_data, scheduler)

    def _recipe(self, nb_epochs: int | None = None, batch_size: int | None = None) -> Recipe:
        """Return the recipe with the call's counts, or else the trainer's, or else its own."""
        epochs, batch_size = (
            next(count for count in counts if count is not None)
            for counts in [
                (nb_epochs, self.nb_epochs, self._config.epochs),
                (batch_size, self.batch_size, self._config.batch_size),
            ]
        )
        require_count("nb_epochs", epochs)
        require_count("batch_size", batch_size)
        return replace(self._config, epochs=epochs, batch_size=batch_size, out=self.out)

    def _budget(self, norm: str) -> Budget:
        budget = checked_budget(self.budget, norm, self.out)
        if self.max_iter is None:
            return budget
        require_count("max_iter", self.max_iter)
        if budget is self.budget and budget.steps != self.max_iter:
            raise InputError(
                f"max_iter is {self.max_iter}, but the budget has {budget.steps} steps. "
                "Give the steps in the budget alone, or give the budget by its name."
            )
        return with_steps(budget, self.max_iter)

    def _core(self, optimizer: Any, scheduler: Any) -> ClassifierTrainer:
        check_eps_step(self.eps_step)
        verbosity(self.verbose)
        require_count("num_random_init", self.num_random_init, 0)
        if self.num_random_init > 1:
            raise InputError(
                "This trainer attacks each batch once, so num_random_init must be 0 or 1. For "
                "restarts, give StochasticFrankWolfe to ART's AdversarialTrainer."
            )
        threat = threat_of(self.classifier, self.norm, self.eps)
        settings = {name: getattr(self, name) for name in PASSED_ON}
        settings["budget"] = self._budget(threat["norm"])
        return ClassifierTrainer(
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
        if scheduler is None:
            scheduler = recipes.scheduler_of(recipe, optimizer)
        elif recipe.schedule is not None or recipe.milestones:
            raise InputError("The config has a schedule, and the call a scheduler. Drop one.")
        core = self._core(optimizer, scheduler)
        identity = recipes.recipe_identity(recipe)
        if whole is not None and recipe.out is not None:
            identity["data"] = Digest.of(whole)
        if whole is not None:
            core.check(*whole)
        if isinstance(validation, list | tuple):
            validation = tuple(map(np.asarray, validation))
        try:
            core.fit(
                loader,
                recipe.epochs,
                validation=validation,
                extra_data=self.extra_data,
                extra_share=self.extra_share,
                out=recipe.out,
                progress=verbosity(self.verbose),
                identity=identity,
            )
        finally:
            if core.history:
                self.history, self.best_weights = core.history, core.best_weights
