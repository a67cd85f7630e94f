"""The papers' training batches: every window of the training rows, reshuffled for each epoch."""

import numpy as np

from ..data.windows import Window


class ShuffledWindows:
    """A step's windows depend on the seed and the step alone, however they are split among processes.

    As in the authors' loaders, an epoch drops the windows that do not fill a batch.
    """

    def __init__(
        self, rows: np.ndarray, window: Window, batch_size: int, seed: int, ranks: int = 1, accumulation: int = 1
    ) -> None:
        # With time as the last axis, each channel of a window is one contiguous copy.
        channels = np.ascontiguousarray(rows.T, dtype=np.float32)
        self._windows = np.lib.stride_tricks.sliding_window_view(channels, window.length, axis=1).swapaxes(0, 1)
        self._context, self._seed, self._accumulation = window.context, seed, accumulation
        self.steps = len(self._windows) // batch_size
        self._shape = (self.steps, accumulation, ranks, batch_size // (accumulation * ranks))
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def __call__(self, index: int, rank: int = 0) -> dict[str, np.ndarray]:
        step, micro_step = divmod(index, self._accumulation)
        epoch, step = divmod(step, self.steps)
        if epoch != self._epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))
            self._epoch, self._order = epoch, order[: np.prod(self._shape)].reshape(self._shape)
        windows = self._windows[self._order[step, micro_step, rank]].swapaxes(1, 2)
        return {"past_values": windows[:, : self._context], "future_values": windows[:, self._context :]}
