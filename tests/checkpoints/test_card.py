import html

from huggingface_hub import ModelCard

from hivetrain.checkpoints.card import model_card
from hivetrain.checkpoints.header import Progress


def card_of(**fields):
    defaults = {"run_id": "run", "step": 40, "commit_hash": "1234", "loss": 2.5, "contributors": {}}
    return ModelCard(model_card(Progress(**defaults | fields), ["config.json", "tokenizer_config.json"]))


def test_states_step_loss_and_contributors_by_rank():
    card = card_of(contributors={"QmSmall": 1000, "QmLarge": 3000})
    assert card.data["hivetrain"] == {"lineage": "", "step": 40, "rollbacks": 0, "commit_hash": "1234"}
    assert "| 40 | 2.5000 | 4,000 | 2 |" in card.text
    assert "| QmLarge | 3,000 | 75.0% |\n| QmSmall | 1,000 | 25.0% |" in card.text


def test_names_stay_text():
    name = "<b>[x](y) | `a` *b* _c_ &amp;"
    card = card_of(run_id=f"{name}\n---\n# more", contributors={name: 1}, loss=None)
    title = card.text.strip().splitlines()[0].removeprefix("# ")
    assert html.unescape(title) == f"{name} --- # more"
    assert not set(title) & set("<>[]()|`*_")
    assert name not in card.text


def test_a_long_list_is_cut():
    card = card_of(contributors={f"Qm{number}": number for number in range(130)})
    assert card.text.count("| Qm") == 100
    assert "the other 30" in card.text
