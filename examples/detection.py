"""An object detector under attack, with the share of objects that it still finds.

python examples/detection.py street.jpg kitchen.jpg

An image's labels are the objects that the model is sure of without an attack. One is still found
while some box overlaps it by half and gives its class more than an even chance. An image is broken
once an object is lost.
"""

import argparse

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from torchvision.ops import box_convert, box_iou
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModelForObjectDetection

import fw_plugins

NAME, MEAN, STD = "facebook/detr-resnet-50", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PORTRAIT = get_sample_data("grace_hopper.jpg", asfileobj=False)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="*", default=[PORTRAIT])
parser.add_argument("--size", type=int, default=160, help="the model was trained at 480 to 800")
parser.add_argument("--eps", type=float, default=0.25 / 255, help="in Linf, where white is 1")
parser.add_argument("--effort", default="standard")
args = parser.parse_args()

network = AutoModelForObjectDetection.from_pretrained(NAME).requires_grad_(False)


def read(path):
    return to_tensor(ImageOps.fit(Image.open(path).convert("RGB"), (args.size, args.size)))


def detect(images):
    """For each image, 100 boxes and their chances by class, without the last: "no object"."""
    output = network(normalize(images, MEAN, STD))
    boxes = box_convert(output.pred_boxes, "cxcywh", "xyxy")
    return list(zip(boxes, output.logits.softmax(2)[..., :-1], strict=True))


def sure_objects(boxes, chances):
    best, classes = chances.max(1)
    return {"boxes": boxes[best > 0.9], "classes": classes[best > 0.9]}


def confidence(detections, objects):
    """For each object, the best chance that an overlapping box gives its class."""
    boxes, chances = detections
    overlaps = box_iou(boxes, objects["boxes"]) > 0.5
    return (chances[:, objects["classes"]] * overlaps).amax(0)


def doubt(outputs, labels):
    """Rises as the objects fade. The logarithm keeps a gradient where the model is very sure."""
    return torch.stack([(1 + 1e-6 - own).log().mean() for own in map(confidence, outputs, labels)])


def share_found(outputs, labels):
    return torch.stack([(own > 0.5).float().mean() for own in map(confidence, outputs, labels)])


images = torch.stack([read(path) for path in args.images])
labels = [sure_objects(*detections) for detections in detect(images)]
for path, objects in zip(args.images, labels, strict=True):
    if not (names := [network.config.id2label[kind] for kind in objects["classes"].tolist()]):
        parser.error(f"The model is sure of nothing in {path}. Leave it out, or raise --size.")
    print(f"{path}: {', '.join(names)}")

task = fw_plugins.tasks.Margin(
    doubt,
    is_wrong=lambda outputs, labels: share_found(outputs, labels) < 1,
    measures={"share_found": share_found},
)
result = fw_plugins.evaluate(detect, (images, labels), args.eps, effort=args.effort, task=task)
print(result)
