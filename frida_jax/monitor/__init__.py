"""The detection pipeline, applied to a deployed federation or to saved rounds instead of the simulator."""

from frida_jax.monitor.audit import Audit
from frida_jax.monitor.findings import ClientSummary, Finding, Findings
from frida_jax.monitor.monitor import Monitor

__all__ = ["Audit", "ClientSummary", "Finding", "Findings", "Monitor"]
