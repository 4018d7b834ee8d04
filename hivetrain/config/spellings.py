"""Flags that people know from hivemind's training scripts, from TRL's, and from Bittensor's subnets."""

RENAMED = {
    # A field of that name would hide a method of pydantic's.
    "json": "as_json",
    "experiment_prefix": "run_id",
    "dht_listen_on": "host_maddrs",
    "store_checkpoins": "store_checkpoints",
    "per_device_train_batch_size": "batch_size_per_step",
    "seq_length": "sequence_length",
    "max_length": "sequence_length",
    "model_name_or_path": "model",
    "dataset_name": "data",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "reward_funcs": "rewards",
    "wallet.name": "wallet_name",
    "wallet.hotkey": "wallet_hotkey",
    "wallet.path": "wallet_path",
    "subtensor.network": "subtensor_network",
    "subtensor.chain_endpoint": "subtensor_chain_endpoint",
}

# These tune machinery that hivetrain does not have. They are accepted, so that an old command still starts.
MEANINGLESS = frozenset(
    {
        "averaging_expiration",
        "backup_every_steps",
        "default_refresh_period",
        "expected_drift_peers",
        "expected_drift_rate",
        "gradient_accumulation_steps",
        "logging_dir",
        "logging_first_step",
        "logging_steps",
        "matchmaking_time",
        "max_refresh_period",
        "metadata_expiration",
        "min_refresh_period",
        "performance_ema_alpha",
        "statistics_expiration",
        "target_group_size",
        "use_google_dns",
        "use_ipfs",
    }
)
