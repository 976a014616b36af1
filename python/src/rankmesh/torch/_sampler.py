"""Deals a data set out to ranks that come and go."""

from typing import Protocol

import numpy as np
import torch

from rankmesh._errors import invalid


class _Attempt(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...


class Sampler:
    """Deals out `samples` indices, `batch` to a step over all ranks together, in a new order on each pass.

    A step's batch depends only on its number. So each sample is in exactly one committed step of each pass, whichever
    ranks take part. The last step of a pass takes what is left. Give the sampler to the Group too: it then refuses a
    job or a checkpoint with other settings, which would skip some samples and repeat others.
    """

    def __init__(self, samples: int, batch: int, seed: int = 0) -> None:
        if samples < 1 or batch < 1 or not 0 <= seed < 1 << 32:
            raise invalid(
                f"a sampler has {samples} samples, batch {batch} and seed {seed}; want 1 or more, and 32 bits"
            )
        self._samples, self._batch, self._seed = int(samples), int(batch), int(seed)
        self.steps_per_pass = -(-self._samples // self._batch)
        self._pass, self._order = -1, torch.empty(0)

    def _whole(self, number: int) -> torch.Tensor:
        current, index = divmod(number, self.steps_per_pass)
        if current != self._pass:
            # Of the generators at hand, only this one promises the same numbers in every version.
            order = np.random.RandomState([self._seed, current]).permutation(self._samples)
            self._pass, self._order = current, torch.from_numpy(order)
        return self._order[index * self._batch : (index + 1) * self._batch]

    def indices(self, step: _Attempt) -> torch.Tensor:
        """Returns this rank's share of the step's batch. It is empty if there are fewer samples than ranks."""
        return self._whole(step.number).tensor_split(step.size)[step.rank].clone()

    def scale(self, step: _Attempt) -> float:
        """Returns the factor for the sum of this rank's losses that makes DDP's average the mean over the batch."""
        return step.size / len(self._whole(step.number))

    def state_dict(self) -> dict[str, int]:
        return {"samples": self._samples, "batch": self._batch, "seed": self._seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state != self.state_dict():
            raise invalid(
                f"the job's sampler has {state}, but this one has {self.state_dict()}; use the job's settings"
            )
