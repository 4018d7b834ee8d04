"""Things that happen to a peer between two of its micro-batches."""

from tests.support.swarm import wait_until


def as_if_by_a_step(trainer):
    """Makes a change to the weights look like a fault within a step. An edit by the loop would be refused."""
    trainer.opt._replica.refresh_model()


def take_steps(founder, count, loss, seen_by):
    """The run takes up to `count` steps on the founder's micro-batches of 2, and `seen_by` receives them."""
    goal = founder.global_step + count
    while founder.global_step < goal and not founder.finished:
        loss().backward()
        founder.step(batch_size=2)
    wait_until(lambda: seen_by._manager.log.head.step >= founder.global_step)
