"""`hivetrain invite` and `hivetrain ban`."""

import logging
import time
from datetime import UTC, datetime

from hivetrain.config.base import did_you_mean, quote
from hivetrain.config.organiser import BanArguments, InviteArguments
from hivetrain.coordinator.office import Office, open_office
from hivetrain.display import table
from hivetrain.errors import ConfigError
from hivetrain.protocol.invitations import Invitation, Token
from hivetrain.protocol.register import EXPIRED, REVOKED, Entries, Register

logger = logging.getLogger(__name__)


def run_invite(arguments: InviteArguments) -> None:
    with open_office(arguments) as office:
        if (admission := office.run.manifest.settings.admission) != "invite":
            raise ConfigError(f"this run's admission is {admission}; restart its coordinator with --admission invite")
        register = office.read_register()
        if arguments.show:
            print(table(("name", "state", "expires", "peer"), [_row(register, key) for key in register.invitations]))
        elif arguments.revoke:
            _revoke(office, register, arguments.name)
        else:
            _invite(office, register, arguments)


def _invite(office: Office, register: Register, arguments: InviteArguments) -> None:
    manifest, expires_at = office.run.manifest, time.time() + arguments.lifetime_seconds
    token = Token.new(manifest.founder, manifest.genesis)
    invitation = Invitation(genesis=manifest.genesis, key=token.key, name=arguments.name, expires_at=expires_at)
    office.amend(register, Entries(invitations=(office.founder.sign(invitation),)))
    logger.info(
        "Invited %s until %s%s. The token is shown only now; they pass it as --invite, or in HIVETRAIN_INVITE",
        *(quote(arguments.name), _date(expires_at), _when(office)),
    )
    print(token.reveal())


def _revoke(office: Office, register: Register, name: str) -> None:
    keys = [key.hex() for key, invitation in register.invitations.items() if invitation.name == name]
    if not keys:
        names = {invitation.name for invitation in register.invitations.values()}
        raise ConfigError(f"nobody is invited as {quote(name)}; {did_you_mean(name, names, 'see --show')}")
    office.amend(register, Entries(rulings=tuple(register.ruling(key, True, REVOKED) for key in keys)))
    logger.info("Revoked %d invitation%s of %s%s", len(keys), "s" * (len(keys) > 1), quote(name), _when(office))


def _row(register: Register, key: bytes) -> tuple[str, str, str, str]:
    invitation, claim = register.invitations[key], register.claims.get(key)
    state = "used" if claim else "unused"
    if (why := register.why_barred(key.hex())) is not None or invitation.expires_at <= time.time():
        state = "expired" if why in (None, EXPIRED) else "revoked"
    elif claim and register.why_barred(claim.peer) is not None:
        state = "banned"
    return invitation.name, state, _date(invitation.expires_at), claim.peer if claim else ""


def run_ban(arguments: BanArguments) -> None:
    with open_office(arguments) as office:
        peer, register = arguments.peer, office.read_register()
        if peer == office.run.manifest.founder:
            raise ConfigError("that is the founder, which cannot be banned; `hivetrain scores` lists the peers' ids")
        if arguments.lift and register.why_barred(peer) is None:
            advice = "`hivetrain scores` shows who is" if office.peer else "if a standby leads, add --initial_peers"
            raise ConfigError(f"{peer} is not banned; {advice}")
        office.amend(register, Entries(rulings=(register.ruling(peer, not arguments.lift, arguments.reason),)))
        logger.info("%s is %s%s", peer, "no longer banned" if arguments.lift else "banned", _when(office))
        if not arguments.lift and office.run.manifest.settings.admission == "open":
            logger.info("The run is open, so its owner can come back under a new identity")
        elif not arguments.lift and office.run.manifest.settings.admission == "secret":
            logger.info("Its owner can come back under a new identity until you run `hivetrain secret --change`")


def _when(office: Office) -> str:
    return "" if office.peer else ", from when the coordinator is started again"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
