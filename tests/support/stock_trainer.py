"""A stock `hivemind.Optimizer` trainer that publishes `{run_id}_metrics` as hivemind's training scripts do.

It imports nothing from hivetrain. It prints its address, then trains one step for each line of its input and prints
the record that it published.
"""

import json
import sys

import hivemind
import torch
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.schema import BytesWithPublicKey, SchemaValidator
from hivemind.utils import get_dht_time
from pydantic.v1 import BaseModel, StrictFloat, StrictInt

RUN_ID = "stock"
BATCH_SIZE = 8


class Record(BaseModel):
    step: StrictInt
    samples_per_second: StrictFloat
    samples_accumulated: StrictInt
    loss: StrictFloat
    mini_steps: StrictInt


class Schema(BaseModel):
    metrics: dict[BytesWithPublicKey, Record]


def train_one_step(model, optimizer):
    start, losses = optimizer.local_epoch, []
    while optimizer.local_epoch == start:
        inputs = torch.randn(BATCH_SIZE, 4)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Record(
        step=optimizer.local_epoch,
        samples_per_second=float(optimizer.tracker.performance_ema.samples_per_second),
        samples_accumulated=BATCH_SIZE * len(losses),
        loss=sum(losses),
        mini_steps=len(losses),
    )


def main():
    signer = RSASignatureValidator()
    dht = hivemind.DHT(
        start=True,
        host_maddrs=["/ip4/127.0.0.1/tcp/0"],
        nat_port_map=False,
        record_validators=[SchemaValidator(Schema, prefix=RUN_ID), signer],
    )
    model = torch.nn.Linear(4, 1)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id=RUN_ID,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        target_batch_size=4 * BATCH_SIZE,
        batch_size_per_step=BATCH_SIZE,
        matchmaking_time=1.0,
        averager_opts={"request_timeout": 0.5},
        tracker_opts={"min_refresh_period": 0.1, "default_refresh_period": 0.1, "max_refresh_period": 0.2},
    )
    try:
        print("address", dht.get_visible_maddrs()[0], flush=True)
        for _ in sys.stdin:
            record = train_one_step(model, optimizer).dict()
            expiration = get_dht_time() + 600
            dht.store(f"{RUN_ID}_metrics", record, expiration, subkey=signer.local_public_key)
            print("published", json.dumps(record), flush=True)
    finally:
        optimizer.shutdown()
        dht.shutdown()


if __name__ == "__main__":
    main()
