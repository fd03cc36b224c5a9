"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = [base * 10**power for power in range(-3, 2) for base in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "plmforge_requests", "Requests, as answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "plmforge_request_seconds",
            "From a request's headers to its last byte of answer.",
            ["route"],
            registry=registry,
            buckets=SECONDS,
        )
        self.queue = Gauge("plmforge_queue", "Requests in hand.", registry=registry)
        self.batch = Histogram(
            "plmforge_batch_size",
            "Texts in a batch, or in a pass of generation.",
            registry=registry,
            buckets=[2**power for power in range(11)],
        )
