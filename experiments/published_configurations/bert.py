"""Hugging Face's BERT as Graphcore's examples train it, with data that has only the right shapes."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import BertConfig, BertModel
from transformers.models.bert.modeling_bert import BertPooler, BertPreTrainingHeads

MASKED_SHARE = 0.15


class Blanks(torch.utils.data.Dataset):
    def __init__(self, split, length):
        self.length = length

    def __len__(self):
        return 1

    def __getitem__(self, index):
        tokens, masked = (torch.zeros(n, dtype=torch.int64) for n in (self.length, round(MASKED_SHARE * self.length)))
        return {"tokens": tokens, "segments": tokens, "padding": tokens, "places": masked, "words": masked, "label": 0}


class PretrainingHead(nn.Module):
    """It predicts only the masked tokens, with the word embedding's own weights."""

    def __init__(self, config, embedding):
        super().__init__()
        self.pooler = BertPooler(config)
        self.heads = BertPreTrainingHeads(config)
        self.heads.predictions.decoder.weight = embedding.weight
        self.heads.predictions.decoder.bias = self.heads.predictions.bias

    def forward(self, states, batch):
        masked = states.gather(1, batch["places"][..., None].expand(-1, -1, states.shape[2]))
        words, following = self.heads(masked, self.pooler(states))
        losses = F.cross_entropy(words.flatten(0, 1), batch["words"].flatten(), reduction="none")
        return losses.view(len(states), -1).mean(dim=1) + F.cross_entropy(following, batch["label"], reduction="none")


class SquadHead(nn.Linear):
    def forward(self, states, batch):
        ends = super().forward(states).unbind(dim=2)
        return sum(F.cross_entropy(each, batch["label"], reduction="none") for each in ends) / 2


class Bert(nn.Module):
    def __init__(self, layers, width, head):
        super().__init__()
        config = BertConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
            attn_implementation="eager",
        )
        bert = BertModel(config, add_pooling_layer=False)
        self.embeddings, self.layers = bert.embeddings, bert.encoder.layer
        self.head = SquadHead(width, 2) if head == "squad" else PretrainingHead(config, self.embeddings.word_embeddings)

    def forward(self, batch):
        states = self.embeddings(batch["tokens"], batch["segments"])
        mask = -1e4 * batch["padding"][:, None, None].to(states.dtype)
        for layer in self.layers:
            states = layer(states, mask)
            states = states[0] if isinstance(states, tuple) else states
        return self.head(states, batch)


def loss(model, batch):
    return model(batch)
