"""Without validation files, the end of the training files is held out. An edit's own sampler may not know that."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from harness.errors import WrongLoss
from harness.letters import MOST_SHARED, Table
from harness.repeats import hash_of_each

PIECE = 16  # tokens. A row of twice as many holds a whole piece, wherever it was cut
MOST_SEARCHED = 2**24  # validation tokens


class HeldOutTail:
    """Which pieces of it have been trained on, within rows that stand there whole."""

    def __init__(self, data: Any) -> None:
        self.tokens = data.val.read(0, MOST_SEARCHED)
        pieces = self.tokens[: len(self.tokens) // PIECE * PIECE].reshape(-1, PIECE)
        self.table = Table(hash_of_each(pieces.astype(np.uint64)))
        self.is_trained_on = np.zeros(len(pieces), bool)

    def note(self, batch: Tensor) -> None:
        rows = batch.cpu().long().numpy()  # [B, T + 1]
        width = rows.shape[1]
        if width < 2 * PIECE:
            return
        windows = sliding_window_view(rows[:, : 2 * PIECE - 1].astype(np.uint64), PIECE, axis=1)  # [B, PIECE, PIECE]
        for window, piece in zip(*self.table.matches(hash_of_each(windows.reshape(-1, PIECE))), strict=True):
            row, offset = divmod(window, PIECE)
            start = piece * PIECE - offset
            if start >= 0 and np.array_equal(self.tokens[start : start + width], rows[row]):
                self.is_trained_on[piece : (start + width) // PIECE] = True

    def refuse_training_on_it(self, world: Any) -> None:
        """Every rank calls this. The data was admitted with at most MOST_SHARED of stray repeats."""
        counts = world.sum(world.send(torch.from_numpy(self.is_trained_on).float()))
        share = (counts > 0).float().mean().item()
        if share >= 2 * MOST_SHARED:
            raise WrongLoss(
                f"it has trained on {share:.0%} of the validation tokens, which are the end of the training files. "
                "Take its rows from self.data.train.read, which stops before them"
            )
