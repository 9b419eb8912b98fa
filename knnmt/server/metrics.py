"""Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from knnmt.pending import Translation

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, queue_length: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="knnmt", registry=registry)
        self.requests = counter("requests", "Requests answered.", ["route", "status"])
        self.segments = counter("segments", "Segments translated.")
        self.reused = counter("reused_segments", "Segments answered by a stored translation.")
        self.tokens = counter("target_tokens", "Tokens generated.")
        self.added = counter("pairs_added", "Pairs added to the store.")
        self.removed = counter("pairs_removed", "Pairs removed from the store.")
        self.seconds = Histogram(
            "knnmt_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        queue = Gauge("knnmt_queue_length", "Requests accepted and unanswered.", registry=registry)
        queue.set_function(queue_length)
        ProcessCollector(registry=registry)

    def count(self, translation: Translation) -> None:
        self.segments.inc()
        self.reused.inc(translation.reused)
        self.tokens.inc(sum(len(each.hypotheses[0].tokens) for each in translation.sentences))
