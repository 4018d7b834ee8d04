"""The founder's orders, which change some of a live run's settings."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from hivetrain.config.run import RunSettings
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Count, IfAny, Message, TaggedRecord, Text

# The run settings that an order may override.
STEERED_SETTINGS = ("target_batch_size", "window_seconds", "max_steps")

MAX_RATE = 1e6

Positive = Annotated[int, Field(gt=0, lt=2**60)]


class Order(TaggedRecord, tag="Order"):
    """A change to a live run that the founder has signed, or several of them merged into one."""

    genesis: Text
    serial: Count
    # Replaces the base learning rate, which the schedule then scales.
    learning_rate: Annotated[float, Field(gt=0, le=MAX_RATE)] | None = None
    target_batch_size: Positive | None = None
    window_seconds: Annotated[float, Field(ge=0.01, le=86400)] | None = None
    max_steps: Positive | None = None
    paused: bool = False
    # The fields that this order changes. The rest may be stale, since its signer may have missed earlier orders.
    sets: Annotated[tuple[Text, ...], IfAny] = ()

    @classmethod
    def sum_of(cls, orders: Iterable["Order"]) -> "Order | None":
        fields: dict[str, object] = {}
        for order in sorted(orders, key=lambda order: order.serial):
            fields |= order.model_dump(include={"genesis", "serial", *order.sets} - {"sets"})
        return cls.model_validate(fields) if fields else None

    def followed_by(self, changes: Mapping[str, object], now: float) -> "Order":
        """Make the next order. Its serial is the time, so the later order wins even across a network partition."""
        own = {"serial": max(self.serial + 1, int(1000 * now)), "sets": tuple(changes)}
        return Order.model_validate({**self.model_dump(), **changes, **own})

    def after_restart(self, settings: RunSettings, before: RunSettings, now: float) -> "Order":
        """Lift the order's overrides of any settings that the founder has changed in its config since the last
        start.
        """
        changed = (name for name in STEERED_SETTINGS if getattr(settings, name) != getattr(before, name))
        lapsed = dict.fromkeys(name for name in changed if getattr(self, name) is not None)
        return self.followed_by(lapsed, now) if lapsed else self

    def applied_to(self, settings: RunSettings) -> RunSettings:
        changes = {name: value for name in STEERED_SETTINGS if (value := getattr(self, name)) is not None}
        return settings.model_copy(update=changes)

    def changes_from(self, earlier: "Order | None") -> str:
        """Describe the changes in words, such as `max_steps 2000, paused`."""
        before = earlier or Order(genesis="", serial=0)
        words = [
            f"{name} as configured" if value is None else f"{name} {value}"
            for name in ("learning_rate", *STEERED_SETTINGS)
            if (value := getattr(self, name)) != getattr(before, name)
        ]
        if self.paused != before.paused:
            words.append("paused" if self.paused else "resumed")
        return ", ".join(words)


class SubmitOrder(Message, tag="Steer"):
    order: Signed


class OrderAccepted(Message, tag="Steered"):
    # The commit of this step will carry the order.
    first_step: Count
