"""Overlaps the decoding, copying and auditing of batches on a device, and the reading of their results.

Each of a few threads takes one batch through all of these stages. Decoders, copies and the convex solver release the
GIL, so while one thread waits for its stage the others keep the GPU and the host's cores busy.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from cwtorch.io.jpeg import Decoder
from cwtorch.scoring.batches import StackedPairs, audit_rows, stacked
from cwtorch.scoring.feed import Feed
from cwtorch.scoring.metrics import Metrics
from cwtorch.scoring.results import Row

THREADS = 3
"""One batch is decoded or copied, one is audited, and one is solved or read on the host."""


class _Outcome(NamedTuple):
    rows: list[Row]
    refused: list[int]
    """The positions of the pairs that the device could not decode."""


class Pipeline:
    """Turns batches on the host into rows. `decoder` is needed for those that hold JPEG files.

    On CUDA, each thread decodes and copies on a stream of its own, but all audits share the caller's stream. An audit
    fills the GPU by itself, and the tensors that an auditor keeps between calls are then ready for every thread.
    """

    def __init__(
        self, feed: Feed, device: torch.device, decoder: Decoder | None, diagnostics: bool, metrics: Metrics | None
    ) -> None:
        self._feed, self._device, self._decoder, self._diagnostics = feed, device, decoder, diagnostics
        self._audit_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._metrics = metrics
        self._own = threading.local()

    def audit_now(self, batch: StackedPairs) -> list[Row]:
        """The rows of one batch, from the calling thread."""
        return self._finished(self._audit(batch))

    def audit_all(self, batches: Iterable[StackedPairs]) -> Iterator[list[Row]]:
        """The rows of each batch, in order. Threads start at the first batch, after a DataLoader has forked."""
        # Neither the user's functions nor other back ends need be safe to call from several threads.
        if self._feed.auditor.runs_user_code or self._device.type not in ("cuda", "cpu"):
            yield from map(self.audit_now, batches)
            return
        pool = ThreadPoolExecutor(THREADS, thread_name_prefix="cwtorch")
        pending: deque[Future[_Outcome]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(self._audit, batch))
                while pending and (len(pending) > THREADS or pending[0].done()):
                    yield self._finished(pending.popleft().result())
            while pending:
                yield self._finished(pending.popleft().result())
        finally:
            pool.shutdown(cancel_futures=True)

    def _finished(self, outcome: _Outcome) -> list[Row]:
        """Refused pairs are read again here, since only one thread may use the feed."""
        again = stacked([map(self._feed.read, outcome.refused)])
        return outcome.rows + [row for batch in again for row in self._audit(batch).rows]

    def _audit(self, batch: StackedPairs) -> _Outcome:
        if (ready := self._on_device(batch)) is not None:
            # `audit_rows` waits for its results, so `ready` outlives every kernel that reads it.
            with _on(self._audit_stream):
                rows = audit_rows(self._feed.auditor, ready, self._diagnostics, sync=False, metrics=self._metrics)
            return _Outcome(rows, [])
        if len(batch.rows) == 1:
            return _Outcome([], [batch.rows[0]["position"]])
        first, second = map(self._audit, batch.halves())
        return _Outcome(first.rows + second.rows, first.refused + second.refused)

    def _on_device(self, batch: StackedPairs) -> StackedPairs | None:
        """The batch with all its tensors in place. None if the decoder refuses one of its files."""
        with self._loading():
            images = {}
            if (jpegs := batch.jpegs) is not None:
                assert self._decoder is not None
                files = jpegs.data.split(jpegs.lengths)
                try:
                    source, edited = self._decoder(files[0::2] + files[1::2], jpegs.shape).chunk(2)
                except RuntimeError:
                    return None
                images = {"source": source, "edited": edited}
            return batch._replace(tensors=images | batch.to(self._device).tensors, jpegs=None)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Runs its body on this thread's stream, and waits until that is done."""
        if self._device.type != "cuda":
            yield
            return
        if not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self._device)
        with _on(self._own.stream):
            yield
            self._own.stream.synchronize()


@contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):  # a new thread starts on GPU 0
        yield
