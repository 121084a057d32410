import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import SGD

from fw_plugins import AdversarialTrainer, InputError
from fw_plugins.callbacks import Callback, EarlyStopping, TensorBoard
from models import linear_problem


def fitted(callback, epochs, *, validates=False, out=None, **settings):
    """The weights never move, so no epoch beats the first."""
    model, x, y = linear_problem()
    optimizer = SGD(model.parameters(), 0)
    trainer = AdversarialTrainer(model, optimizer, eps=0.001, callbacks=[callback], **settings)
    validation = (x, y) if validates else None
    return trainer.fit([(x, y)] * 2, epochs, validation=validation, out=out, progress=False)


def test_a_callback_sees_each_batch_and_epoch_in_order():
    seen = []

    class Log(Callback):
        def on_batch_end(self, trainer, batch):
            seen.append((batch.number, batch.attack_steps))

        def on_epoch_end(self, trainer, epoch):
            seen.append(epoch)

    first, second = fitted(Log(), 2)
    assert seen == [(1, 10), (2, 1), first, (3, 1), (4, 1), second]


def test_early_stopping_counts_across_a_restart_and_after_the_ramp(tmp_path):
    runs = (fitted(EarlyStopping(2), epochs, validates=True, out=tmp_path) for epochs in (2, 9, 9))
    assert list(map(len, runs)) == [2, 3, 3]
    assert len(fitted(EarlyStopping(1), 9, validates=True, eps_ramp=3)) == 4
    with pytest.raises(InputError, match="validation data"):
        fitted(EarlyStopping(), 1)


def test_tensorboard_reads_back_a_resumed_run(tmp_path):
    for epochs in (1, 2):
        history = fitted(TensorBoard(tmp_path / "board", every=1), epochs, out=tmp_path)
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in board.Scalars("batch/attack_steps")] == [10, 1, 1, 1]
    losses = {event.step: event.value for event in board.Scalars("epoch/loss")}
    assert losses == pytest.approx({2: history[0].loss, 4: history[1].loss})
