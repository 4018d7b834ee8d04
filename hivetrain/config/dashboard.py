"""Where the coordinator serves its dashboard."""

from pydantic import Field

from hivetrain.config.base import Settings


class DashboardSettings(Settings):
    dashboard: bool = Field(default=True, description="Serve the dashboard, its API and Prometheus metrics.")
    dashboard_host: str = Field(default="127.0.0.1", description="The address that the dashboard listens on.")
    dashboard_port: int | None = Field(default=None, ge=0, le=65535, description="Its port; 0 is any that is free.")
