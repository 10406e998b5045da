"""Kinds of model that PopTorch takes, against plain PyTorch."""

import copy

import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, options, plain_call
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch


def assert_trains_alike(model, x, y, made, calls=3):
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    executor = poptorch.trainingModel(model, made, optimizers[0])
    for _ in range(calls):
        expected = plain_call(reference, optimizers[1], x, y, micro_batches=made.Training.gradient_accumulation)
        assert_close(executor(x, y)[0], expected)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.lax
def test_recurrent_layers(kind):
    def forward(self, tokens, labels):
        logits = self.head(self.recurrent(self.embedding(tokens))[0][:, -1])
        return F.cross_entropy(logits, labels), logits

    recurrent = kind(4, 3, batch_first=True, bidirectional=True)
    model = Forward(forward, embedding=nn.Embedding(9, 4), recurrent=recurrent, head=nn.Linear(6, 2))
    assert_trains_alike(model, torch.randint(9, (4, 3)), torch.randint(2, (4,)), options(accumulation=2))


@pytest.mark.parametrize(("weights", "inputs"), [(torch.float, torch.half), (torch.half, torch.float)])
def test_an_lstm_follows_its_inputs_dtype(weights, inputs):
    lstm, x = nn.LSTM(4, 3).to(weights), torch.randn(2, 2, 4).to(inputs)
    output, (hidden, _) = poptorch.inferenceModel(lstm)(x)
    assert (output.dtype, hidden.dtype) == (inputs, inputs)
    assert_close(output.float(), lstm.float()(x.float())[0], tolerance=2e-3)


@pytest.mark.lax
def test_a_sparse_embedding_trains_as_a_dense_one():
    def forward(self, tokens, labels):
        return F.cross_entropy(self.embedding(tokens), labels), tokens

    model, dense = (Forward(forward, embedding=nn.Embedding(5, 3, sparse=sparse)) for sparse in (True, False))
    dense.load_state_dict(model.state_dict())
    x, y = torch.tensor([0, 2, 2, 4]), torch.tensor([0, 1, 2, 0])
    poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=1))(x, y)
    plain_call(dense, torch.optim.SGD(dense.parameters(), lr=1), x, y)
    assert_same_weights(model, dense)


@pytest.mark.lax
def test_batch_norm_without_momentum_keeps_a_plain_average():
    def forward(self, x, y):
        return F.mse_loss(self.norm(x), y), x

    model = Forward(forward, norm=nn.BatchNorm1d(3, momentum=None))
    assert_trains_alike(model, torch.randn(12, 3), torch.randn(12, 3), options(accumulation=3))
    assert model.norm.momentum is None


def test_a_transformer_with_a_causal_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, dropout=0), 1, enable_nested_tensor=False)
    x, mask = torch.randn(3, 2, 4), nn.Transformer.generate_square_subsequent_mask(3)
    assert_close(poptorch.inferenceModel(encoder)(x, mask), encoder(x, mask))


def test_functions_whose_python_side_reads_values():
    def forward(self, x, labels):
        x = self.linear(x).repeat_interleave(2, dim=-1) + F.one_hot(labels, 4)
        x = torch.distributions.Normal(x, 1.0).log_prob(torch.zeros(()))
        return F.cross_entropy(x, labels, label_smoothing=0.2, ignore_index=3), x

    model = Forward(forward, linear=nn.Linear(3, 2))
    assert_trains_alike(model, torch.randn(6, 3), torch.tensor([0, 3, 1, 2, 2, 1]), options(accumulation=2))


def test_a_parametrized_module():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).eval(), torch.randn(2, 3)
    assert_close(poptorch.inferenceModel(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_is_refused_by_name():
    with pytest.raises(poptorch.Error, match="1 is TorchScript"):
        poptorch.inferenceModel(nn.Sequential(nn.ReLU(), torch.jit.script(nn.Linear(1, 1))))


def test_forward_may_name_the_ipu_device():
    model = Forward(lambda _, x: x.to("ipu") + torch.ones(1, device="ipu:0"))
    assert poptorch.inferenceModel(model)(torch.ones(1)) == 2


def test_a_pipelined_hugging_face_bert():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=20, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    bert = transformers.BertForMaskedLM(config)
    poptorch.BeginBlock(bert.bert.encoder.layer[1], ipu_id=1)
    poptorch.BeginBlock(bert.cls, ipu_id=0)  # Its weight is the embedding's.

    def forward(self, tokens, labels):
        return self.bert(tokens, attention_mask=tokens > 0, labels=labels)[:2]

    made = options(accumulation=5).setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    tokens = torch.randint(1, 20, (10, 6))
    tokens[::2, 4:] = 0
    assert_trains_alike(Forward(forward, bert=bert), tokens, tokens.masked_fill(tokens == 0, -100), made)


def test_a_hugging_face_decoder_returns_its_own_output_class_and_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 5))
    output = poptorch.inferenceModel(model, options(2))(tokens[:, :4])
    expected = model(tokens)
    assert type(output) is type(expected)
    continued = model(tokens[:, 4:], past_key_values=output.past_key_values)
    assert_close(torch.cat([output.logits, continued.logits], dim=1), expected.logits)
