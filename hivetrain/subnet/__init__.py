"""The bridge to a Bittensor subnet. Only `chain` and `wallet` import the SDK, and only once a netuid is given."""
