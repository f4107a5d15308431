"""Finds the faults in a job's events for which a cluster's node is taken out of service."""

from stoker.gpu.health.records import GpuIncident
from stoker.protocol.events import Finished, GpuTelemetry, HealthChecked, JobEvent


def find_gpu_fault(event: JobEvent) -> str:
    """Return what an event says about a GPU that is, or is about to be, quarantined."""
    match event:
        case HealthChecked():
            for checkup in event.checkups:
                for finding in checkup.findings:
                    if finding.level == "fault" and not finding.transient and not finding.of_machine:
                        return f"{checkup.gpu}: {finding.message}"
        case GpuTelemetry():
            for reading in event.seen:
                if isinstance(reading, GpuIncident) and reading.quarantines:
                    return reading.describe()
        case Finished():
            return "; ".join(event.quarantined)
    return ""
