"""Sends to an OpenTelemetry receiver over HTTP: series as gauges, and incidents as log records."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ...errors import Error
from .tracker import PREFIX, Notice, Outcome, Point

SCOPE = "smdebug_stream"
_SEVERITIES = {"critical": SeverityNumber.ERROR, "warning": SeverityNumber.WARN}


class OtlpTracker:
    """Exports each value with its step's time, which the SDK's instruments can't be given."""

    def __init__(self, run: str, scripts_run: Mapping[str, str]) -> None:
        service = os.environ.get("OTEL_SERVICE_NAME", "smdebug-stream")
        self._resource = Resource.create({"service.name": service, f"{PREFIX}.run": run})
        self._run = {f"{PREFIX}.run": run}
        self._metrics, self._logs = OTLPMetricExporter(), OTLPLogExporter()
        # Records are exported from here, since a processor would hide that the receiver refused.
        self._records = InMemoryLogRecordExporter()  # type: ignore[no-untyped-call, unused-ignore]
        provider = LoggerProvider(self._resource)
        provider.add_log_record_processor(SimpleLogRecordProcessor(self._records))
        self._logger = provider.get_logger(SCOPE)

    def link(self, scripts_run: Mapping[str, str]) -> None:
        """OpenTelemetry has no runs. OTEL_RESOURCE_ATTRIBUTES ties ours to the job's telemetry."""

    def log(self, points: Sequence[Point]) -> None:
        self._export_gauges([(each.time, {**each.values, "step": each.step}) for each in points])

    def notify(self, notice: Notice) -> None:
        alert = notice.alert
        level = alert.severity if alert.state == "firing" else ""
        self._export_record("incident", alert.time, level, notice.text, notice.fields)

    def finish(self, outcome: Outcome) -> None:
        if outcome.totals:
            self._export_gauges([(time.time(), outcome.totals)])
        self._export_record("verdict", time.time(), outcome.level, outcome.text, outcome.fields)

    def _export_gauges(self, samples: Sequence[tuple[float, Mapping[str, float]]]) -> None:
        by_name = defaultdict(list)
        for when, values in samples:
            for name, value in values.items():
                point = sdk.NumberDataPoint(self._run, 0, int(1e9 * when), value)
                by_name[f"{PREFIX}.{name.replace('/', '.')}"].append(point)
        gauges = [sdk.Metric(name, "", "", sdk.Gauge(own)) for name, own in by_name.items()]
        scope = sdk.ScopeMetrics(InstrumentationScope(SCOPE), gauges, "")
        data = sdk.MetricsData([sdk.ResourceMetrics(self._resource, [scope], "")])
        _check(self._metrics.export(data))

    def _export_record(
        self, kind: str, when: float, level: str, text: str, fields: Mapping[str, str | int]
    ) -> None:
        severity = _SEVERITIES.get(level, SeverityNumber.INFO)
        self._records.clear()
        self._logger.emit(
            timestamp=int(1e9 * when),
            severity_number=severity,
            severity_text=severity.name,
            event_name=f"{PREFIX}.{kind}",
            body=text,
            attributes={f"{PREFIX}.{key}": value for key, value in fields.items()},
        )
        _check(self._logs.export(self._records.get_finished_logs()))


def _check(result: Any) -> None:
    if result.name != "SUCCESS":
        raise Error("the receiver can't be reached, or refuses; check OTEL_EXPORTER_OTLP_ENDPOINT")
