"""`python generating.py WORDS` is `hivetrain WORDS`, with a language task that has sample generations."""

import sys

from hivetrain.cli import main
from hivetrain.tasks.base import Generation
from hivetrain.tasks.causal_lm import CausalLM

# A formula, markup, Markdown, a terminal's escape, a right-to-left override and half of a surrogate pair.
HOSTILE = '=1+1 <img src=x onerror="document.title=1"> &amp;\n```\n# ![a](b) **c**\n```\n\x1b[2J\x00\u202e\ud800 蜂'
SHOWN = HOSTILE.partition("\x1b")[0] + r"\x1b[2J\x00\u202e\ud800 蜂"


def sample_generations(task, model):
    """The second completion tells which weights wrote it."""
    return [Generation(HOSTILE, HOSTILE), Generation("The loss?", str(task.held_out_loss(model, 8)))]


if __name__ == "__main__":
    CausalLM.sample_generations = sample_generations
    sys.exit(main(sys.argv[1:]))
