"""`hivetrain invite` and `hivetrain ban`."""

import logging
import time
from datetime import UTC, datetime

from hivetrain.config.admin import BanArguments, InviteArguments
from hivetrain.config.base import did_you_mean, quote
from hivetrain.coordinator.admin_client import AdminClient, open_admin_client
from hivetrain.display import table
from hivetrain.errors import ConfigError
from hivetrain.protocol.access_list import EXPIRED, REVOKED, AccessEntries, AccessList
from hivetrain.protocol.invitations import Invitation, Token

logger = logging.getLogger(__name__)


def run_invite(arguments: InviteArguments) -> None:
    with open_admin_client(arguments) as admin:
        if (admission := admin.run.manifest.settings.admission) != "invite":
            raise ConfigError(f"this run's admission is {admission}; restart its coordinator with --admission invite")
        access_list = admin.read_access_list()
        if arguments.show:
            print(
                table(("name", "state", "expires", "peer"), [_row(access_list, key) for key in access_list.invitations])
            )
        elif arguments.revoke:
            _revoke(admin, access_list, arguments.name)
        else:
            _invite(admin, access_list, arguments)


def _invite(admin: AdminClient, access_list: AccessList, arguments: InviteArguments) -> None:
    manifest, expires_at = admin.run.manifest, time.time() + arguments.lifetime_seconds
    token = Token.new(manifest.founder, manifest.genesis)
    invitation = Invitation(genesis=manifest.genesis, key=token.key, name=arguments.name, expires_at=expires_at)
    admin.update_access_list(access_list, AccessEntries(invitations=(admin.founder.sign(invitation),)))
    logger.info(
        "Invited %s until %s%s. The token is shown only now; they pass it as --invite, or in HIVETRAIN_INVITE",
        *(quote(arguments.name), _date(expires_at), _when(admin)),
    )
    print(token.reveal())


def _revoke(admin: AdminClient, access_list: AccessList, name: str) -> None:
    keys = [key.hex() for key, invitation in access_list.invitations.items() if invitation.name == name]
    if not keys:
        names = {invitation.name for invitation in access_list.invitations.values()}
        raise ConfigError(f"nobody is invited as {quote(name)}; {did_you_mean(name, names, 'see --show')}")
    admin.update_access_list(
        access_list, AccessEntries(rulings=tuple(access_list.ruling(key, True, REVOKED) for key in keys))
    )
    logger.info("Revoked %d invitation%s of %s%s", len(keys), "s" * (len(keys) > 1), quote(name), _when(admin))


def _row(access_list: AccessList, key: bytes) -> tuple[str, str, str, str]:
    invitation, claim = access_list.invitations[key], access_list.claims.get(key)
    state = "used" if claim else "unused"
    if (why := access_list.why_barred(key.hex())) is not None or invitation.expires_at <= time.time():
        state = "expired" if why in (None, EXPIRED) else "revoked"
    elif claim and access_list.why_barred(claim.peer) is not None:
        state = "banned"
    return invitation.name, state, _date(invitation.expires_at), claim.peer if claim else ""


def run_ban(arguments: BanArguments) -> None:
    with open_admin_client(arguments) as admin:
        peer, access_list = arguments.peer, admin.read_access_list()
        if peer == admin.run.manifest.founder:
            raise ConfigError("that is the founder, which cannot be banned; `hivetrain scores` lists the peers' ids")
        if arguments.lift and access_list.why_barred(peer) is None:
            advice = "`hivetrain scores` shows who is" if admin.peer else "if a standby leads, add --initial_peers"
            raise ConfigError(f"{peer} is not banned; {advice}")
        admin.update_access_list(
            access_list, AccessEntries(rulings=(access_list.ruling(peer, not arguments.lift, arguments.reason),))
        )
        logger.info("%s is %s%s", peer, "no longer banned" if arguments.lift else "banned", _when(admin))
        if not arguments.lift and admin.run.manifest.settings.admission == "open":
            logger.info("The run is open, so its owner can come back under a new identity")
        elif not arguments.lift and admin.run.manifest.settings.admission == "secret":
            logger.info("Its owner can come back under a new identity until you run `hivetrain secret --change`")


def _when(admin: AdminClient) -> str:
    return "" if admin.peer else ", from when the coordinator is started again"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
