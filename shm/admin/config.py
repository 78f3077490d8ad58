"""A daemon's settings, and their defaults."""

from dataclasses import dataclass, field
from typing import Final

DEFAULT_CORPUS_BYTES: Final = 256 << 20
DEFAULT_SNAPSHOT_INTERVAL_S: Final = 60
DEFAULT_IDLE_TIMEOUT_S: Final = 60
DEFAULT_METRICS_HOST: Final = "127.0.0.1"


@dataclass(frozen=True)
class DaemonConfig:
    """A daemon's settings. Use only plain values, as a background daemon receives them as JSON."""

    name: str
    workers: int
    cpus: list[int] | None = None
    busy_poll: bool = False
    group_id: int | None = None
    memory_limit_bytes: int | None = None  # None: follow the host's memory.
    corpus_bytes: int = DEFAULT_CORPUS_BYTES
    state_dir: str | None = None  # An absolute path.
    snapshot_interval_s: int = DEFAULT_SNAPSHOT_INTERVAL_S
    retention_s: int | None = None
    discard_excess: bool = False  # Start even if changed settings drop stored responses.
    fleet: str | None = field(default=None, repr=False)  # A URL, which may hold a password.
    idle_timeout_s: int = DEFAULT_IDLE_TIMEOUT_S
    metrics_host: str = DEFAULT_METRICS_HOST
    metrics_port: int | None = None
    namespace_metrics: bool | None = None  # None: only on a loopback address.
    log_file: str | None = None  # An absolute path, which is opened again once it is rotated.
    log_bytes_max: int | None = None  # At this size the daemon rotates `log_file` itself.
    owner_pid: int | None = None  # The daemon ends once this process is no longer its parent.
    is_private: bool = False  # Its name will not be used again.
