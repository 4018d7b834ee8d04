import torch
from torch.optim.lr_scheduler import LambdaLR

from hivetrain.protocol.commit import Outcome
from hivetrain.replica.replica import Replica


def test_a_restored_schedule_follows_its_present_function_at_once():
    def replica(factor):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1.0)
        return Replica(optimizer, scheduler=LambdaLR(optimizer, factor))

    before, after = replica(lambda step: 1 / (1 + step)), replica(lambda step: 0.5**step)
    before.schedule.seek(3, lambda step: Outcome(None, 0))
    after.load_training_state(before.training_state())
    assert [each.optimizer.param_groups[0]["lr"] for each in (before, after)] == [0.25, 0.125]
