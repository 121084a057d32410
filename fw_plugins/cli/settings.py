"""The settings of each command. A field gives a flag, a key in a config and a line of help."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fw_plugins.settings.values import (
    any_eps,
    names,
    norm_name,
    number,
    numbers,
    radii,
    setting,
    share,
    text_or_mapping,
    wholes,
)
from fw_plugins.training.keys import Recipe

CONSTRAINTS_HELP = (
    "for a table, in YAML: frozen, only_rise, only_fall, bounds, category_changes, rules and "
    "one_hot, such as '{frozen: [age], category_changes: 1, rules: [amount <= 500 * months]}'"
)


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The settings that name a model and its data, which most commands share."""

    model: str | None = setting(
        None,
        "timm:NAME, hf:NAME, robustbench:NAME, an .onnx file, program:FILE for torch.export and "
        "TorchScript, module:callable or file.py:callable",
    )
    weights: str | None = setting(None, "a safetensors file or a state dict")
    weights_key: str | None = setting(None, "which of a checkpoint's sets of weights, such as ema")
    model_dir: str = setting("models", "RobustBench's model folder")
    mean: tuple[float, ...] | None = setting(
        None, "normalise inside the attack with this mean per channel, and std", numbers
    )
    std: tuple[float, ...] | None = setting(None, "see mean", numbers)
    size: int | None = setting(None, "resize and crop images to this side; by default the model's")
    preprocessing: Literal["Res256Crop224", "BicubicRes256Crop224", "Res224", "Crop288"] | None = (
        setting(None, "resize and crop images as RobustBench does under this name")
    )
    data: str | None = setting(
        None,
        "cifar10, cifar100, mnist, imagenet, digits, an image folder, an .npz, CSV or Parquet "
        "file, or a saved Hugging Face data set",
    )
    label: str | None = setting(None, "a table's column of labels, or several with commas")
    ignore: tuple[str, ...] | None = setting(None, "its columns that are no features", names)
    images: str | None = setting(None, "the folder of the images that it names; by default its own")
    masks: str | None = setting(
        None, "the folder of the masks, for --task segmentation; by default masks/ beside images/"
    )
    column_types: str | dict[str, Any] | None = setting(
        None,
        "how to take a table's columns, such as age=number,zip=category; the types are number, "
        "whole and category",
        text_or_mapping,
    )
    data_dir: str = setting("data", "where the named data sets lie, or are downloaded to")
    n: int | None = setting(None, "use only this many samples; under torchrun, write --samples")
    class_order: Literal["numeric", "alphabetical", "names"] | None = setting(
        None,
        "whether class 2 comes before class 10, or names if such numbers are the model's class "
        "names; by default as the model answers",
    )
    white: float | None = setting(None, "white in images of more than 8 bits, such as 4095", number)
    bounds: tuple[float, ...] | None = setting(
        None, "the range of the inputs: by default 0,1, and none for a table's features", numbers
    )
    normalized: bool = setting(False, "true if an .npz file has had mean and std applied already")
    device: str | None = setting(None, "by default a GPU, if there is one")
    workers: int | None = setting(None, "processes that load images; by default 4 for a GPU")
    seed: int = setting(0, "seeds every random choice")


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """The settings that say what a model's output means. Each is named as in its task."""

    task: Literal[
        "classification", "multi-label", "regression", "similarity", "margin", "segmentation"
    ] = setting("classification", "what the model's output means")
    chosen: tuple[int, ...] | None = setting(
        None, "for multi-label, the indices of the labels under attack; by default all", wholes
    )
    tolerance: tuple[float, ...] | None = setting(
        None, "for regression, the largest error that is right: one, or one per output", numbers
    )
    relative: bool | None = setting(None, "the tolerance is a share of the true value")
    direction: tuple[str, ...] | None = setting(
        None, "the errors that count: both, up or down; one, or one per output", names
    )
    impersonate: bool | None = setting(
        None, "for similarity, the references are those of others, which the attacker must match"
    )
    function: str | None = setting(
        None, "for margin, file.py:name of function(output, y), which is wrong where it is above 0"
    )
    ignore_index: int | None = setting(None, "for segmentation, the value of unlabelled pixels")


@dataclass(frozen=True, kw_only=True)
class Evaluate(TaskSettings, Sources):
    """Measure clean and robust accuracy, and write a report."""

    eps: tuple[float, ...] | dict[str, float] | str | None = setting(
        None, "8/255; 2/255,8/255 for a curve; Linf=8/255,L2=0.5 for a union; or auto", any_eps
    )
    norm: str | None = setting(
        None, "Linf, L2, L1, L0 or patch; by default Linf, or the model's", norm_name
    )
    effort: Literal["quick", "standard", "thorough", "reference"] = setting(
        "standard",
        "thorough gives all survivors the full effort, and reference AutoAttack",
    )
    levels: int | None = setting(None, "256 keeps examples to values that 8-bit images can hold")
    threshold: tuple[float, ...] | None = setting(
        None,
        "for multi-label, the score above which a label is present: 0; for similarity, the least "
        "cosine of a match",
        numbers,
    )
    targets: str | None = setting(None, "the class to reach, or an .npy file with one for each row")
    top_k: int = setting(1, "a sample is right while its label is among so many top classes")
    reject: int | None = setting(None, "pushing a sample into this class is no success")
    scale: str | dict[str, Any] | None = setting(
        None,
        "a feature may move by eps times its scale: numbers with commas, an .npy file, or for a "
        "table months=3,amount=500, or range for each column's range, or range:FILE",
        text_or_mapping,
    )
    constraints: dict[str, Any] | None = setting(None, CONSTRAINTS_HELP)
    batch_size: int | None = setting(None, "by default chosen by device and input size")
    chunk_size: int | None = setting(None, "samples per unit of work: 2,048 to 128, by size")
    max_passes: int | None = setting(
        None, "the most passes through the model for a sample, on average"
    )
    precision: Literal["auto", "model", "bf16", "fp16"] = setting(
        "auto", "for the searches; auto is fp16 on a GPU, where that agrees"
    )
    draws: int = setting(1023, "the most fresh draws for a randomised model's verdict")
    compile: bool = setting(False, "run the searches on the compiled model")
    out: str | None = setting(
        None, "the run folder; the same command again resumes, and with more n, eps or effort adds"
    )
    fail_under: float | None = setting(
        None, "exit with 3 if robust accuracy is below this share, such as 0.4", share
    )
    per_class: bool = setting(False, "hold each class to fail_under too")
    autoattack: int = setting(0, "also run the real AutoAttack on so many samples, and compare")
    baselines: bool = setting(False, "also run FGSM and PGD-20, in a finished run too")
    png: bool = setting(False, "write the examples as verified 8-bit images, under out/examples")
    transfer: str | None = setting(None, "do not attack, but score this run folder's examples")


@dataclass(frozen=True, kw_only=True)
class Train(Recipe, TaskSettings, Sources):
    """Train or fine-tune a model against Frank-Wolfe attacks."""

    scale: str | dict[str, Any] | None = setting(
        None, "a feature may move by eps times its scale, written as for evaluate", text_or_mapping
    )
    constraints: dict[str, Any] | None = setting(None, CONSTRAINTS_HELP)
    task_threshold: tuple[float, ...] | None = setting(
        None, "the threshold of multi-label or similarity, which evaluate calls threshold", numbers
    )
    channels_last: bool = setting(False, "keep the model's weights in the channels-last layout")
    validation: int | None = setting(
        None, "training samples held out to choose the best epoch: a tenth, at most 1000"
    )
    test_data: str | None = setting(
        None, "for the closing accuracies; by default the data's test split, if it has one"
    )
    test_samples: int = setting(1000, "the most samples that they are measured on; 0 skips them")


@dataclass(frozen=True, kw_only=True)
class Diagnose(Sources):
    """Look for gradient masking, and write a page of pictures with a verdict."""

    n: int | None = setting(200, "use only this many samples")
    eps: float | None = setting(None, "a radius such as 8/255", number)
    norm: Literal["Linf", "L2", "L1"] | None = setting(None, "by default Linf, or the model's")
    queries: int = setting(1000, "Square's queries per sample")
    batch_size: int | None = setting(None, "by default chosen by device and input size")
    out: str = setting("diagnosis.html", "the page to write, or a folder for it")


@dataclass(frozen=True, kw_only=True)
class CheckAttack(Sources):
    """Plant an example in each ball, and count how many an attack finds. Exits 3 if too few."""

    n: int | None = setting(100, "use only this many samples")
    eps: float | None = setting(None, "a radius such as 8/255", number)
    norm: Literal["Linf", "L2", "L1"] | None = setting(None, "by default Linf, or the model's")
    attack: str | None = setting(
        None,
        "by default our ensemble; or a class such as torchattacks:PGD or fw_plugins:ASFW; or "
        "file.py:function, which is called with (model, x, y) and returns the examples",
    )
    batch_size: int | None = setting(None, "by default chosen by device and input size")


@dataclass(frozen=True, kw_only=True)
class Leaderboard(Sources):
    """Write a RobustBench entry: the reference AutoAttack's figure on the standard images."""

    data: str | None = setting(None, "cifar10, cifar100 or imagenet; by default the model's")
    norm: Literal["Linf", "L2"] | None = setting(None, "by default Linf, or the model's")
    batch_size: int | None = setting(None, "by default chosen by device and input size")
    out: str | None = setting(None, "the run folder, whose name the entry takes; it resumes")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Rebuild the reports of runs, and compare the runs in a table and on a page."""

    runs: tuple[str, ...] = field(default=(), metadata={"help": "run folders", "positional": True})
    format: Literal["markdown", "latex", "csv"] = setting("markdown", "the printed table's form")
    table: Literal["accuracy", "differences", "runs"] | None = setting(
        None, "by default accuracy, with differences in Markdown; or runs if one is a training run"
    )
    eps: tuple[float, ...] | None = setting(None, "the radii to list; by default all", radii)
    labels: tuple[str, ...] | None = setting(None, "a name for each model, or for each run", names)
    threat_labels: tuple[str, ...] | None = setting(None, "a title for each threat's column", names)
    out: str | None = setting(
        None,
        "a page (.html), the figure of the curves (.pdf, .svg, .png) or the table (.tex, .md, "
        ".csv); for several runs, comparison.html",
    )


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Train a plain and a robust model on bundled digits, offline, and evaluate both."""

    out: str = setting("runs/demo", "the folder for its runs")
