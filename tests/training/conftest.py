import pytest
import torch

import cwtorch as cw


@pytest.fixture
def auditor():
    return cw.Auditor(cw.atlas.stored(["a", "b", "c"], ["one", "two", "two"]), cw.grid(1, 4), threshold=0.25)


@pytest.fixture(scope="session")
def images():
    """Witnesses and black edits with a chosen table of costs (B,3,4)."""

    def make(costs):
        costs = torch.as_tensor(costs, dtype=torch.float32)
        witnesses = costs[:, :, None, None].expand(-1, -1, 3, 2, -1).repeat_interleave(2, 4)
        return witnesses, torch.zeros_like(witnesses[:, 0])

    return make


@pytest.fixture(scope="session")
def regrouped():
    """A batch sampler that changes the order, as one that groups pictures by their shape does."""

    class Regrouped:
        def __init__(self, indices):
            self.indices = indices

        def __iter__(self):
            groups = ([index for index in self.indices if index % 3 == rest] for rest in range(3))
            return (group for group in groups if group)

        def __len__(self):
            return len(list(iter(self)))

    return Regrouped
