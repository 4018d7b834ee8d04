"""Where the coordinator serves its dashboard."""

import re
from ipaddress import ip_address

from pydantic import Field, field_validator

from hivetrain.config.base import Settings, quote

DEFAULT_PORT = 8484

_HOST_NAME = re.compile(r"(?![\d.]+$)([a-z\d][a-z\d-]{0,62}\.)*[a-z\d][a-z\d-]{0,62}", re.ASCII)


class DashboardSettings(Settings):
    dashboard: bool = Field(default=True, description="Serve the dashboard, its API and Prometheus metrics.")
    dashboard_host: str = Field(
        default="127.0.0.1", description="The address that the dashboard listens on; 0.0.0.0 lets anyone see it."
    )
    dashboard_port: int | None = Field(
        default=None, ge=0, le=65535, description=f"Its port. By default {DEFAULT_PORT}, or another if that is taken."
    )

    @field_validator("dashboard_host")
    @classmethod
    def _check_dashboard_host(cls, value: str) -> str:
        try:
            return str(ip_address(value.removeprefix("[").removesuffix("]")))
        except ValueError:
            if _HOST_NAME.fullmatch(value.lower()):
                return value.lower()
        raise ValueError(
            f"{quote(value)} is not an IP address or a host name; give one such as 0.0.0.0, "
            "and a port in --dashboard_port"
        )
