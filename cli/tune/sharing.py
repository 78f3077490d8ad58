"""Who would share responses under the advised settings, and in which namespace."""

import secrets
from typing import NamedTuple


class Sharing(NamedTuple):
    """All engines on a host meet in one daemon, so no two deployments may get the same name."""

    name: str
    is_named: bool  # The user chose the name, and so asked that all requests share it.
    has_tenants: bool  # Each request then names its own namespace, which starts with `name`.

    @classmethod
    def choose(cls, given_name: str | None, has_tenants: bool) -> "Sharing":
        return cls(given_name or f"app-{secrets.token_hex(6)}", bool(given_name), has_tenants)

    @property
    def engine_namespace(self) -> str | None:
        """The engine's own. With tenants it has none, so a request with no name shares nothing."""
        return None if self.has_tenants else self.name

    def describe(self) -> str:
        if self.has_tenants:
            return (
                "These flags share nothing until your gateway sets `ngramd_namespace` on each "
                f"request. Set it to {self.name}-TENANT: that prefix is new, so no other "
                "deployment's tenant has the same name."
            )
        origin = "as you asked" if self.is_named else "which is new for this run of tune"
        return (
            f"These flags name the namespace {self.name!r}, {origin}. All users of all engines "
            "that get it draft from each other's responses, so give it to one deployment only. If "
            "its users must be kept apart, tune with --namespace-field or --no-corpus."
        )
