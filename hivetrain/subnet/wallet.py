"""A peer's hotkey. The SDK is only ever handed this key and never its wallet, so it cannot open the coldkey."""

import shlex
from typing import TYPE_CHECKING

from hivetrain.config.base import quote
from hivetrain.config.subnet import ChainSettings
from hivetrain.errors import ConfigError
from hivetrain.extras import require
from hivetrain.protocol.hotkeys import HotkeyLink, link_text

if TYPE_CHECKING:
    from bittensor.sp_core import Keypair


def load_hotkey(settings: ChainSettings) -> "Keypair":
    require("bittensor", "--netuid")
    from bittensor import Wallet
    from bittensor.sp_core import KeyfileError, WrongPasswordError
    from bittensor.wallet import DEFAULT_WALLET_PATH

    which = f"the hotkey {quote(settings.wallet_hotkey)} of the wallet {quote(settings.wallet_name)}"
    folder = str(settings.wallet_path or DEFAULT_WALLET_PATH)
    try:
        hotkey = Wallet(settings.wallet_name, settings.wallet_hotkey, folder).hotkey
        # A file that holds only a public key loads too.
        hotkey.sign(b"hivetrain")
    except FileNotFoundError:
        raise ConfigError(
            f"{which} is not in {folder}; check --wallet.name, --wallet.hotkey and --wallet.path, "
            f"or make it with `btcli wallet create {_btcli_flags(settings)}`"
        ) from None
    except (OSError, ValueError, EOFError, KeyfileError, WrongPasswordError) as error:
        # The SDK's own message may quote the file, and so the key.
        raise ConfigError(f"cannot sign with {which} ({type(error).__name__}); check its file in {folder}") from None
    return hotkey


def is_signed_by_hotkey(link: HotkeyLink, peer: str) -> bool:
    from bittensor.sp_core import verify

    try:
        return bool(verify(link_text(link.genesis, peer), link.signature, link.hotkey))
    except ValueError:
        return False


def not_registered(hotkey: str, settings: ChainSettings) -> ConfigError:
    network = settings.network if settings.network == settings.network_name else "URL"
    return ConfigError(
        f"the hotkey {hotkey} is not registered in subnet {settings.netuid} on {settings.network_name}; register it "
        f"with `btcli subnets register --netuid {settings.netuid} --network {network} {_btcli_flags(settings)}`"
    )


def _btcli_flags(settings: ChainSettings) -> str:
    flags = ["--wallet", settings.wallet_name, "--wallet-hotkey", settings.wallet_hotkey]
    return shlex.join(flags + ["--wallet-path", str(settings.wallet_path)] * bool(settings.wallet_path))
