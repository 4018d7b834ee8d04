"""The coordinator's web page, with its JSON API and Prometheus metrics."""

from hivetrain.dashboard.service import Dashboard

__all__ = ["Dashboard"]
