"""Prometheus's side of things: who a scraper is, and the text that it gets."""

import hmac
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from spacebox.config.settings import Settings
from spacebox.model.node import Gauge

PATH = "/metrics"

disable_created_metrics()  # type: ignore[no-untyped-call]


def is_scraper(settings: Settings, offered: str | None) -> bool:
    token = settings.metrics_token
    return bool(token and offered and hmac.compare_digest(offered.encode(), token.encode()))


def response(gauges: list[Gauge]) -> Response:
    """Render `gauges` and this process's counters for Prometheus."""
    text = generate_latest() + generate_latest(_Gauges(gauges))
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@dataclass(frozen=True)
class _Gauges(Collector):
    gauges: list[Gauge]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for each in self.gauges:
            if isinstance(each.value, Mapping):
                family = GaugeMetricFamily(each.name, each.help, labels=[each.label])
                for label, value in each.value.items():
                    family.add_metric([label], value)
                yield family
            else:
                yield GaugeMetricFamily(each.name, each.help, float(each.value))
