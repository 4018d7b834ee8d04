"""libp2p streams and DHT records. The only package that imports hivemind."""

import logging
import sys
import traceback

from hivetrain.errors import HivetrainError

if sys.platform == "win32":
    raise HivetrainError("hivetrain's libp2p daemon does not run on native Windows; use WSL2")


def _import_hivemind() -> None:
    import torch.multiprocessing

    # Importing hivemind changes two process-wide settings. Nothing here needs either, so they are put back.
    sharing_strategy = torch.multiprocessing.get_sharing_strategy()
    warning_name = logging.getLevelName(logging.WARNING)
    try:
        import hivemind  # noqa: F401
    except Exception as error:
        # Extension modules report an interrupt as a failure to import.
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from error
        raise HivetrainError(_explain(error)) from error
    finally:
        torch.multiprocessing.set_sharing_strategy(sharing_strategy)
        logging.addLevelName(logging.WARNING, warning_name)


def _explain(error: Exception) -> str:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    # Each release of protobuf refuses newer generated code in its own way, but always while that code is imported.
    in_generated_code = any(frame.filename.endswith("_pb2.py") for frame in traceback.extract_tb(error.__traceback__))
    if in_generated_code and (version := getattr(sys.modules.get("google.protobuf"), "__version__", None)):
        return f"hivemind does not work with protobuf {version} ({cause}); run: pip install --upgrade 'protobuf>=5.29'"
    return (
        f"hivemind cannot be imported ({cause}); install hivetrain in a new virtual environment "
        "with the tested versions: pip install -c constraints.txt ."
    )


if sys.modules.get("hivemind") is None:
    _import_hivemind()
