import torch

from hivetrain.trainer.batch_norm import allow_single_samples


def test_a_single_sample_uses_the_running_statistics_and_leaves_them_alone():
    layer, plain, batch = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), torch.randn(4, 3)
    allow_single_samples(layer)
    torch.testing.assert_close(layer(batch), plain(batch))
    torch.testing.assert_close(layer(batch[:1]), plain.eval()(batch[:1]))
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())
    assert layer.training
