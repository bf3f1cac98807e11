"""Property: padding that a rehearsal on two rows has approved leaves a whole batch's results as they were.

On the host, where an example costs no compile. test_bucketing.py trains each task on the device.
"""

import functools

import pytest
import torch
import transformers as hf
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from xla_dash.worker.bucketing import bucketer
from xla_dash.worker.bucketing.inputs import Inputs, pad, size_of

BERT = {
    "vocab_size": 50,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
GPT = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2}
T5 = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
# For each task: its model, and a row's label.
TASKS = {
    "classify": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT)), lambda row: row[0] % 2),
    "regress": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **BERT)),
        lambda row: row[0] / 9,
    ),
    "tag": (
        lambda: hf.RobertaForTokenClassification(hf.RobertaConfig(pad_token_id=0, **BERT)),
        lambda row: row % 2,
    ),
    "mask": (lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)), lambda row: row.where(row >= row[0], -100)),
    "causal": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT)), lambda row: row),
    "translate": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **T5)),
        lambda row: row[::2],
    ),
}


@functools.cache
def model_for(task):
    torch.manual_seed(0)
    return TASKS[task][0]().eval()


def results(model, inputs, tensors):
    model.zero_grad()
    output = model(**inputs.rebuild(tensors)[1])
    output.loss.backward()
    return output, torch.cat(
        [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    )


@pytest.mark.parametrize("task", TASKS)
@settings(deadline=None, max_examples=25, derandomize=True)
@given(
    rows=st.lists(st.lists(st.integers(1, 49), min_size=2, max_size=12), min_size=2, max_size=5),
    side=st.sampled_from(["left", "right"]),
    extras=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
)
def test_approved_padding_changes_no_loss_gradient_or_prediction(task, rows, side, extras):
    model, rows = model_for(task), list(map(torch.tensor, rows))
    stack = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    labels = list(map(TASKS[task][1], rows))
    batch = {"input_ids": stack(rows), "attention_mask": (stack(rows) != 0).long()}
    batch["labels"] = stack(labels, padding_value=-100) if labels[0].dim() else torch.stack(labels)
    inputs = Inputs.of((), batch)
    call = bucketer._Call(model, model, inputs)
    call._hosted = padded = inputs.tensors
    refused = []
    for axis, extra in zip((inputs.rows(), *inputs.text_axes(model)), extras, strict=False):
        edge = size_of(axis, padded) + extra
        try:
            padded = pad(padded, axis, edge, call.find_recipe(axis, edge).fills)
        except bucketer._NotInert:
            refused.append(axis)
        except bucketer._Inconclusive:
            assume(False)
    assert refused == ([inputs.rows()] if task == "regress" else [])

    (plain, gradient), (grown, grown_gradient) = (results(model, inputs, t) for t in (inputs.tensors, padded))
    torch.testing.assert_close(grown.loss, plain.loss)
    torch.testing.assert_close(grown_gradient, gradient, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(grown.logits[tuple(map(slice, plain.logits.shape))], plain.logits)
