"""A speech recogniser under attack, on clips of different lengths, with the word error rate.

python examples/speech.py --clip one.wav "open the door" --clip two.wav "good morning"

The CTC loss guides the search, and the transcript decides: a clip is broken once a word is wrong.
"""

import argparse

import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import nn
from transformers import AutoModelForCTC, AutoTokenizer

import fw_plugins

NAME, RATE = "facebook/wav2vec2-base-960h", 16_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--clip", nargs=2, action="append", required=True, metavar=("WAV", "WORDS"))
parser.add_argument("--eps", type=float, default=3e-5, help="in Linf, where a clip's peak is 1")
parser.add_argument("--effort", default="standard")
args = parser.parse_args()

network = AutoModelForCTC.from_pretrained(NAME).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def read(path):
    """One channel at the model's rate, with a peak of 1."""
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    clip = torch.tensor(resample_poly(mono - mono.mean(), RATE, rate), dtype=torch.float32)
    return clip / clip.abs().max()


def recognise(waveforms, lengths):
    """Each clip's scores by frame and letter. This model hears padding, so it gets none."""
    clips = (waveform[None, :length] for waveform, length in zip(waveforms, lengths, strict=True))
    return [network((clip - clip.mean()) / clip.std()).logits[0] for clip in clips]


def ctc_loss(scores, text):
    letters = torch.tensor([*tokenizer(text).input_ids, tokenizer.word_delimiter_token_id])
    return nn.functional.ctc_loss(scores.log_softmax(1), letters, [len(scores)], [len(letters)])


def word_error_rate(scores, text):
    """The edit distance between the words that were heard and said, for each word said."""
    heard, said = tokenizer.decode(scores.argmax(1)).split(), text.split()
    edits = list(range(len(said) + 1))
    for word in heard:
        before, edits = edits, [edits[0] + 1]
        for i, other in enumerate(said):
            edits.append(min(before[i] + (word != other), before[i + 1] + 1, edits[i] + 1))
    return edits[-1] / len(said)


def losses(outputs, texts):
    return torch.stack(list(map(ctc_loss, outputs, texts)))


def error_rates(outputs, texts):
    return torch.tensor(list(map(word_error_rate, outputs, texts)))


clips, texts = [read(path) for path, _ in args.clip], [words.upper() for _, words in args.clip]
waveforms, lengths = nn.utils.rnn.pad_sequence(clips, batch_first=True), list(map(len, clips))
task = fw_plugins.tasks.Margin(
    losses,
    is_wrong=lambda outputs, texts: error_rates(outputs, texts) > 0,
    measures={"word_error_rate": error_rates},
)
result = fw_plugins.evaluate(
    recognise,
    (waveforms, texts),
    args.eps,
    effort=args.effort,
    task=task,
    bounds=(-1, 1),
    side_inputs={"lengths": lengths},
)
print(result)
