"""A plain, dear attack that shares no code with the product, as a yardstick for its figures."""

import torch


def survives_pgd(model, x, y, eps, *, restarts=2, steps=40):
    """Which samples withstand Linf PGD on each class's lead and on cross-entropy, with restarts."""
    classes = model(x[:1]).shape[1]
    runs = restarts * classes
    clean, labels = x.repeat(runs, *[1] * (x.ndim - 1)), y.repeat(runs)
    # The run that would aim at the label itself takes cross-entropy.
    targets = torch.arange(runs).repeat_interleave(len(x)) % classes
    noise = torch.rand(clean.shape, generator=torch.Generator().manual_seed(0))
    point, is_right = (clean + eps * (2 * noise - 1)).clamp(0, 1), torch.ones_like(labels).bool()
    for step in range(steps + 1):
        logits = model(point.requires_grad_())
        is_right &= logits.argmax(1) == labels
        leads = logits - logits.gather(1, labels[:, None])
        loss = leads.gather(1, targets[:, None])[:, 0].where(targets != labels, leads.logsumexp(1))
        (gradient,) = torch.autograd.grad(loss.sum(), point)
        point = point.detach() + eps * (1 - step / steps) * gradient.sign()
        point = point.clamp(clean - eps, clean + eps).clamp(0, 1)
    return is_right.view(runs, -1).all(0) & (model(x).argmax(1) == y)
