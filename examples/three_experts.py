"""A GPT-2, a BERT and an XLM serve each other on this machine. Flags go to all three, as --max_steps 200."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "configs" / "experts"
HIVETRAIN = [sys.executable, "-m", "hivetrain"]
FLAGS = ["--host_maddrs=/ip4/127.0.0.1/tcp/0", "--max_steps=300", "--save_checkpoint_step_interval=50", *sys.argv[1:]]

Path("runs").mkdir(exist_ok=True)
folder = Path(tempfile.mkdtemp(prefix="experts-", dir="runs"))

with contextlib.ExitStack() as stack:

    def start(name: str, *flags: str) -> subprocess.Popen[str]:
        own = [f"--config={CONFIGS / name}.yaml", f"--name={name}", f"--output_dir={folder / name}"]
        command = [*HIVETRAIN, "expert", *own, *FLAGS, *flags]
        expert = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(expert.terminate)
        return expert

    # It founds the run and stays until the end. Being the only causal model, it teaches, and asks nobody.
    founder = start("gpt2", "--max_steps=none")
    if founder.stdout is None or not (line := founder.stdout.readline()):
        sys.exit(founder.wait())
    address = f"--initial_peers={line.split()[-1]}"
    # Each waits for the founder alone: the other might have finished and left before it is seen.
    for other in [start(name, address, "--min_experts=1") for name in ("bert", "xlm")]:
        if other.wait():
            sys.exit(other.returncode)
    subprocess.run([*HIVETRAIN, "status", address], check=True)

print(f"\nEach model is in {folder}/NAME/best, and from_pretrained opens it.")
