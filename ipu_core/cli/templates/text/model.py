"""A bag of tokens: it averages their embeddings, and classifies the average. It is plain PyTorch."""

from torch import Tensor, nn


class Net(nn.Module):
    """The data gives `vocabulary_size` and `classes`, and conf/model/net.yaml the rest."""

    def __init__(self, vocabulary_size: int, classes: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.embedding.weight, std=0.02)  # The default of 1 would drown what a small data set teaches.
        # A pipeline shares out `layers` among its IPUs, and puts `head` on the last.
        self.layers = nn.Sequential(nn.Sequential(nn.Linear(width, width), nn.ReLU()))
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.embedding(input_ids)
        mask = attention_mask.unsqueeze(2).to(tokens.dtype)  # 0 for padding.
        return self.head(self.layers((tokens * mask).sum(dim=1) / mask.sum(dim=1)))
