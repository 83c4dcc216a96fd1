import pytest
import torch
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

from rag_circuits.models.relative_attention import speed_up


def tiny_deberta():
    torch.manual_seed(0)
    config = DebertaV2Config(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        position_biased_input=False,
        position_buckets=16,
        max_position_embeddings=40,
        norm_rel_ebd="layer_norm",
        initializer_range=0.4,
    )
    return DebertaV2ForSequenceClassification(config).eval()


@pytest.mark.parametrize("length", [1, 2, 33, 128, 129, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.25)])
def test_states_equal_those_of_transformers_with_padding_and_past_the_last_bucket(length, dtype, tolerance):
    network = tiny_deberta()
    ids = torch.randint(1, 50, (2, length))
    mask = torch.ones_like(ids)
    mask[1, length // 2 + 1 :] = 0
    expected = network.deberta(ids, mask).last_hidden_state

    speed_up(network.to(dtype))
    states = network.deberta(ids, mask).last_hidden_state

    assert states.isfinite().all()
    assert (states - expected)[mask.bool()].abs().max() < tolerance


def test_gradients_equal_those_of_transformers_after_the_weights_change():
    ids = torch.randint(1, 50, (2, 140))
    plain = tiny_deberta()
    fast = tiny_deberta()
    speed_up(fast)
    fast(ids)
    for network in (plain, fast):
        network.deberta.encoder.layer[0].attention.self.key_proj.weight.data *= 0.5
        network(ids).logits.sum().backward()

    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    torch.testing.assert_close(
        {name: weight.grad for name, weight in fast.named_parameters()}, expected, atol=1e-4, rtol=1e-3
    )
