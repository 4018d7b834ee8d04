"""python -m benchmarks.base_memory LAYERS: the memory that QLoRA takes on that many layers of a 7B model."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hivetrain.config.hardware import HardwareSettings
from hivetrain.config.plan import PlanArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.plan.run import make_plan
from hivetrain.tasks import load_task, prepare_job
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import build_pieces

# Those of Qwen2.5-7B.
LAYERS = 28
_SIZES = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
_VOCABULARY = 152064


def _arguments(folder: Path, layers: int) -> PlanArguments:
    AutoConfig.for_model("qwen2", num_hidden_layers=layers, vocab_size=_VOCABULARY, **_SIZES).save_pretrained(folder)
    flags = f"--config=qlora --model={folder} --data={folder}/a.jsonl --peers=4 --bandwidth=20 --gradient_checkpointing"
    return parse_arguments(PlanArguments, flags.split())


def measure(folder: Path, layers: int) -> dict[str, int]:
    """Return the peak bytes of torch's tensors in a step on one full sample, as a card would have to hold them."""
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    (folder / "a.jsonl").write_text(json.dumps({"prompt": "Count.", "completion": "1 " * 2000}))
    (folder / "model.safetensors").touch()
    planned_whole = make_plan(_arguments(folder, LAYERS)).given.memory.least_on_card
    planned = make_plan(arguments := _arguments(folder, layers)).given.memory.least_on_card
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).save_pretrained(folder)
    task = load_task(*prepare_job(arguments.job_settings(), folder / "files"))
    model = task.build_model(initial_weights=True)
    engine = Engine(task, model, Hardware(torch.device("cpu"), "bf16"), HardwareSettings(gradient_checkpointing=True))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        engine.backward(build_pieces(task, [0]))
        task.build_optimizer(model).step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    peak = int(torch.tensor([size for _, size in changes]).cumsum(0).max())
    scales = sum(each.quant_state.absmax.nbytes for each in model.parameters() if hasattr(each, "quant_state"))
    weights = sum(each.nbytes for each in model.parameters()) + scales
    return {"measured": weights + peak, "planned": planned, "planned_whole": planned_whole}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(scratch), int(sys.argv[1]))))
