"""The processes that torchrun started for one run.

They exchange a few words before and after the work, through torch.distributed's store. No process group is made,
so a program that has its own, or wants one later, is not disturbed.
"""

import json
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch

from cwtorch.errors import InputError

_ROUNDS = count()


@cache
def _store() -> Any:
    distributed: Any = torch.distributed
    # A rank that is done may wait for days; torchrun ends them all if one dies.
    store, _, _ = next(distributed.rendezvous("env://", timeout=timedelta(days=14)))
    return distributed.PrefixStore(f"cwtorch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Team:
    """Every process of a team must make the same calls, in the same order."""

    def __init__(self, shard: bool = True) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if shard and "RANK" in os.environ else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0

    def agree(self, step: Callable[[], Any]) -> Any:
        """Run `step` everywhere, wait for all, and return rank 0's JSON result. A refusal is raised on every rank."""
        if self.size == 1:
            return step()
        try:
            result = {"value": step()}
        except (InputError, OSError) as error:
            result = {"error": f"{error} (rank {self.rank})"}
        store, turn = _store(), next(_ROUNDS)
        store.set(f"{turn}/{self.rank}", json.dumps(result))
        results = [json.loads(store.get(f"{turn}/{rank}")) for rank in range(self.size)]
        store.set(f"{turn}/read/{self.rank}", "")
        if self.rank == 0:  # it may host the store, so it leaves last
            store.wait([f"{turn}/read/{rank}" for rank in range(self.size)])
        for each in results:
            if "error" in each:
                raise InputError(each["error"])
        return results[0]["value"]
