"""torchattacks' conventions, and the repairs that its base class needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack

from fw_integrations.signatures import verbosity
from fw_plugins.core.checks import as_inputs, checked_labels
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import change, eval_mode, modes_restored, set_mode
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import Wrapped, device_of
from fw_plugins.problem.side_inputs import GivenSideInputs, SideInputs
from fw_plugins.tasks import task_of


class HostAttack(Attack, ABC):  # type: ignore[misc]
    """The base of our attacks in torchattacks. Settings are attributes, read at each call."""

    _side_inputs: SideInputs | None = None

    _normalization_applied: bool | None

    def __init__(self, name: str, model: nn.Module, **settings: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"torchattacks needs a torch.nn.Module, but the model is a {type(model).__name__}. "
                "Wrap it in one, or use the attacks in fw_plugins, which take any function."
            )
        super().__init__(name, model)
        self._levels: int | None = None
        self._cache = EngineCache()
        for key, value in settings.items():
            setattr(self, key, value)

    @abstractmethod
    def _run(self, model: nn.Module, images: Tensor, labels: Any, **options: Any) -> Any:
        """Call the core, with the model's modes set and the targets chosen."""

    def run(self, images: Tensor, labels: Tensor | None = None, **options: Any) -> Any:
        """Attack as a call does, but return the whole result instead of the examples alone.

        Args:
            images: The clean inputs.
            labels: Their labels. None takes the model's own predictions.
            **options: ``mask``, which is 0 where a value must not change, and ``side_inputs``, the
                model's further arguments by name.
        """
        images = as_inputs(images)
        images = images.to(device_of(self.model, self.device or images.device))
        with modes_restored(self.model):
            self._change_model_mode(self.model.training)
            if self.targeted and len(images) and task_of(self.task).has_classes:
                labels = self._targets(images, labels, options.get("side_inputs"))
            return self._run(self._attacked_model(), images, labels, **options)

    @property
    def execution(self) -> Execution | None:
        """The last call's device, and how many of its steps were replayed or why none was."""
        return self._cache.execution

    def _change_model_mode(self, given_training: bool) -> None:
        """The host's own would call a ``train`` or an ``eval`` that has another meaning."""
        if self._model_training:
            super()._change_model_mode(given_training)
        else:
            set_mode(self.model, False)

    def _attacked_model(self) -> nn.Module:
        """The bare model where that will do, so that a new eps does not count as a new model."""
        is_own = getattr(self.get_logits, "__func__", None) is HostAttack.get_logits
        if is_own and self._normalization_applied is not False:
            model: nn.Module = self.model
            return model
        return Wrapped(self.get_logits, self.model)

    def forward(self, images: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        adversarial: Tensor = self.run(images, labels, **options).adversarial
        return adversarial

    def __call__(self, inputs: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        # The host's own call undoes and redoes the normalisation, which rounds the verified
        # examples, and after an exception it leaves the attack and the model in the wrong state.
        return self.forward(inputs, labels, **options)

    def _threat(self) -> dict[str, Any]:
        # Inside a MultiAttack the flag is False: images come raw, and get_logits normalises them.
        used = self.normalization_used if self._normalization_applied else None
        return {
            "norm": self.norm,
            "eps": self.eps,
            "bounds": self.bounds,
            "normalization": used and (used["mean"].flatten(), used["std"].flatten()),
            "levels": self._levels,
            "constraints": self.constraints,
        }

    def _manner(self) -> dict[str, Any]:
        return {"progress": verbosity(self.verbose), "keep_modes": self._model_training}

    def _targets(self, images: Tensor, labels: Any, side_inputs: GivenSideInputs | None) -> Any:
        if self.attack_mode == "targeted(label)":
            return labels
        with ExitStack() as undo:
            # The host's target functions pass only the images on.
            change(self, "_side_inputs", SideInputs.of(side_inputs, len(images)), undo)
            if labels is not None:
                shown = images if side_inputs else images[:1]
                classes = self.get_output_with_eval_nograd(shown).shape[1]
                labels = checked_labels(labels, len(images), classes).to(images.device)
            return self.get_target_label(undo.enter_context(self._raw(images)), labels)

    @contextmanager
    def _raw(self, images: Tensor) -> Iterator[Tensor]:
        """Target functions expect the host's state during ``forward``: images not normalised."""
        if not self._normalization_applied:
            yield images
            return
        self._set_normalization_applied(False)
        try:
            yield self.inverse_normalize(images)
        finally:
            self._set_normalization_applied(True)

    def get_logits(self, inputs: Tensor, labels: Tensor | None = None, **side_inputs: Any) -> Any:
        if self._normalization_applied is False:
            inputs = self.normalize(inputs).to(inputs.dtype)
        return self.model(inputs, **side_inputs)

    def get_output_with_eval_nograd(self, inputs: Tensor) -> Tensor:
        model = Wrapped(self.get_logits, self.model)
        with eval_mode(model), torch.no_grad():
            probed = probe(model, inputs, len(inputs), pads=False, side_inputs=self._side_inputs)
            return probed.scores(inputs).logits

    def save(
        self,
        data_loader: Any,
        save_path: Any = None,
        verbose: bool = True,
        return_verbose: bool = False,
        save_predictions: bool = False,
        save_clean_inputs: bool = False,
        save_type: str = "float",
    ) -> Any:
        """With ``save_type="int"`` the search keeps to 8-bit images, so no rounding follows."""
        if (verbose or return_verbose or save_predictions) and not task_of(self.task).has_classes:
            raise InputError(
                "torchattacks computes its accuracy and predictions for classes. For this task, "
                "pass verbose=False, and leave out return_verbose and save_predictions."
            )
        self._levels = 256 if save_type == "int" else None
        try:
            with modes_restored(self.model):
                summary = super().save(
                    data_loader,
                    save_path,
                    verbose,
                    return_verbose or save_predictions,  # or the host computes no predictions
                    save_predictions,
                    save_clean_inputs,
                    save_type,
                )
        finally:
            self._levels = None
        return summary if return_verbose else None

    @staticmethod
    def to_type(inputs: Tensor, type: str) -> Any:
        if type == "int" and inputs.is_floating_point():
            # The host truncates, which can drop a pixel by a whole level.
            return (inputs * 255).round().to(torch.uint8)
        return Attack.to_type(inputs, type)
