"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from greta.serve.pool import WorkerPool

_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600]
_GAUGES = {
    "worker_up": ("Whether the worker is ready.", lambda w: w.state == "ready"),
    "sequences_running": ("Sequences in the batch.", lambda w: w._status.running),
    "sequences_waiting": ("Sequences in the queue.", lambda w: w._status.waiting),
    "cache_pages": ("Pages of the KV cache.", lambda w: w._facts.pages),
    "cache_pages_used": ("Pages that sequences hold.", lambda w: w._status.pages_used),
}
_ENGINE_COUNTERS = {
    "tokens_generated": "Tokens generated.",
    "prefix_tokens_reused": "Prompt tokens found in the prefix cache.",
    "draft_tokens": "Drafted tokens that were checked.",
    "draft_tokens_accepted": "Drafted tokens that were right.",
    "preemptions": "Times that a sequence had to give its pages back.",
    "prefill_steps": "Steps over prompts.",
    "decode_steps": "Steps over generated tokens.",
}


class Metrics(Collector):
    def __init__(self, pool: WorkerPool) -> None:
        self._workers = pool._replicas
        self.registry = r = CollectorRegistry()
        self.responses = Counter("greta_responses", "Responses.", ["path", "status"], registry=r)
        self.disconnects = Counter("greta_disconnects", "Clients that left early.", registry=r)
        self.prompt_tokens = Counter("greta_prompt_tokens", "Prompt tokens taken.", registry=r)
        self.first_token = Histogram(
            "greta_first_token_seconds", "Time to a first token.", buckets=_SECONDS, registry=r
        )
        self.duration = Histogram(
            "greta_answer_seconds", "Time to a last token.", buckets=_SECONDS, registry=r
        )
        ProcessCollector(registry=r)
        r.register(self)

    def collect(self) -> Iterator[Metric]:
        """An engine's counters reset when its process restarts."""
        names = ["worker", "device"]
        workers = [([str(index), w.device], w) for index, w in enumerate(self._workers)]
        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"greta_{name}", meaning, labels=names)
            for labels, worker in workers:
                gauge.add_metric(labels, read(worker))  # type: ignore[no-untyped-call]
            yield gauge
        for name, meaning in _ENGINE_COUNTERS.items():
            counter = CounterMetricFamily(f"greta_{name}", meaning, labels=names)
            for labels, worker in workers:
                counter.add_metric(labels, worker._status.counters.get(f"llm.{name}", 0))
            yield counter
        restarts = CounterMetricFamily("greta_worker_restarts", "Restarts.", labels=names)
        for labels, worker in workers:
            restarts.add_metric(labels, worker.restarts)
        yield restarts
