import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scaling.analysis.flops import gpt_flops_per_sample
from scaling.config.compose import load_settings
from scaling.models.data import CountingText, sample_indices
from scaling.models.gpt import GPT


def test_gpt_small_is_gpt2_with_a_padded_vocabulary():
    with torch.device("meta"):
        model = GPT(load_settings(["model=gpt-small", "model.vocabulary=50257"]).model)
    assert sum(each.numel() for each in model.parameters()) == 124_439_808


@pytest.mark.parametrize("name", ["gpt-tiny", "gpt-small"])
def test_the_closed_form_is_what_torch_counts(name):
    shape = load_settings([f"model={name}"]).model
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        GPT(shape)(torch.zeros(1, shape.context + 1, dtype=torch.long)).backward()
    assert counter.get_total_flops() == pytest.approx(gpt_flops_per_sample(shape), rel=0.001)


def test_a_sample_depends_only_on_the_seed_and_its_index():
    def batch(seed, size, rank, ranks):
        indices = sample_indices(3, size, rank, ranks)
        return CountingText(load_settings([]).model, seed, indices, torch.device("cpu")).batch(2)

    assert torch.equal(batch(7, 6, 0, 1), torch.cat([batch(7, 2, rank, 3) for rank in range(3)]))
    assert not torch.equal(batch(7, 6, 0, 1), batch(8, 6, 0, 1))
