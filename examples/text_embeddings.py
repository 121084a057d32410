"""A sentiment classifier under attack in embedding space, with its attention mask as a side input.

python examples/text_embeddings.py --positive "A fine film." --negative "I want my evening back."

A changed embedding is no longer a word, so the figure is that of a stronger attacker than one who
can only edit the text.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fw_plugins

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEGATIVE = ["Dull.", "I want my evening back.", "The plot makes no sense.", "A tedious, ugly mess."]
POSITIVE = ["Superb.", "I would watch it again.", "Slow, but worth it.", "A warm and funny film."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--negative", nargs="*", default=NEGATIVE, metavar="SENTENCE")
parser.add_argument("--positive", nargs="*", default=POSITIVE, metavar="SENTENCE")
parser.add_argument("--eps", type=float, default=0.2, help="in L2, over a sentence's embeddings")
parser.add_argument("--effort", default="standard")
args = parser.parse_args()

network = AutoModelForSequenceClassification.from_pretrained(NAME).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(args.negative + args.positive, padding=True, return_tensors="pt")
embeddings = network.get_input_embeddings()(tokens.input_ids)
labels = torch.tensor([0] * len(args.negative) + [1] * len(args.positive))


def classify(embeddings, attention_mask):
    return network(inputs_embeds=embeddings, attention_mask=attention_mask).logits


result = fw_plugins.evaluate(
    classify,
    (embeddings, labels),
    args.eps,
    norm="L2",
    effort=args.effort,
    bounds=None,
    side_inputs={"attention_mask": tokens.attention_mask},
)
print(result)
