"""One page of metrics for the cluster. Replicas keep their own counters, so a restart resets no other's."""

from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families


class _Families:
    def __init__(self) -> None:
        self.by_name: dict[str, Metric] = {}

    def collect(self) -> Iterator[Metric]:
        return iter(self.by_name.values())


def merge(pages: Iterable[tuple[str, bytes]]) -> bytes:
    """Join the named replicas' pages, with a `replica` label on every sample."""
    families = _Families()
    for replica, page in pages:
        for family in text_string_to_metric_families(page.decode()):
            merged = families.by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
    return generate_latest(families)
