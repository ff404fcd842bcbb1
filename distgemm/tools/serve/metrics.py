"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .catalog import Model

_SECONDS = [float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5)]


class Metrics:
    """Labels come from the checkpoint, never from a request."""

    def __init__(self, batch_sizes: list[int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.queued = Gauge(
            "distgemm_queued_requests", "Requests accepted and not yet answered.", registry=registry
        )
        self._requests = Counter(
            "distgemm_requests", "Inference requests.", ["model", "code"], registry=registry
        )
        self._latency = Histogram(
            "distgemm_request_seconds",
            "From a successful request's headers to the end of its response.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._rows = Histogram(
            "distgemm_batch_rows",
            "Rows in a batch, without padding.",
            ["model"],
            buckets=sorted(batch_sizes),
            registry=registry,
        )
        self._flops = Counter(
            "distgemm_flops", "Floating-point operations asked for.", ["model"], registry=registry
        )
        self._tflops = Gauge(
            "distgemm_tflops",
            "TFLOP/s of the latest batch, over a time that includes its transfers.",
            ["model"],
            registry=registry,
        )
        # Finding a series by its labels costs more than updating it.
        self._successes: dict[str, tuple[Counter, Histogram]] = {}

    def count_success(self, model: Model, seconds: float) -> None:
        if (series := self._successes.get(model.name)) is None:
            series = self._requests.labels(model.name, 200), self._latency.labels(model.name)
            self._successes[model.name] = series
        series[0].inc()
        series[1].observe(seconds)

    def count_refusal(self, model: Model | None, status: int) -> None:
        self._requests.labels(model.name if model else "", int(status)).inc()

    def count_batch(self, model: Model, rows: int, seconds: float) -> None:
        flops = 2 * rows * model.in_features * model.out_features
        self._rows.labels(model.name).observe(rows)
        self._flops.labels(model.name).inc(flops)
        self._tflops.labels(model.name).set(flops / seconds / 1e12)
