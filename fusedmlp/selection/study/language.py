"""Training small language models on one text, so that their shapes can be compared."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import charset_normalizer
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp.errors import InputError
from fusedmlp.latency.transformers import Network, common_head_width, require_memory
from fusedmlp.selection.deadline import Progress
from fusedmlp.shapes.transformer import Transformer
from fusedmlp.wording import byte_size, plural

SEEDS = (0, 1)
SEQUENCES = 24  # in a step
_LARGEST_TEXT = 50 * 10**6
_FEWEST_TOKENS = 1000
_MOST_SCORED = 2**16  # held-out tokens; more would cost time and not move the loss
# A word, or any other single character. Chinese and Japanese put no spaces between words.
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+(?:'\w+)*|\S")


@dataclass(frozen=True)
class Text:
    """Token 0 stands for every word outside the vocabulary."""

    train: Tensor
    held_out: Tensor  # [sequences, context + 1], each starting at the last token of the one before
    known: int  # words and marks in the vocabulary

    @property
    def frequency_loss(self) -> float:
        """Of guessing each token by its count in the training part, plus one."""
        counts = self.train.bincount(minlength=self.known + 1).double() + 1
        return -float((counts / counts.sum()).log()[self.held_out[:, 1:]].mean())


def read_text(path: Path, vocabulary: int, context: int) -> Text:
    """The last tenth is held out, and has no say in the vocabulary."""
    if vocabulary < 2:
        raise InputError("--train needs a --vocab of 2 or more")
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_TEXT:
        raise InputError(f"{path} is over {byte_size(_LARGEST_TEXT)}; give a part of it")
    if (decoded := charset_normalizer.from_bytes(content).best()) is None:
        raise InputError(f"{path} is not plain text; save it as UTF-8")
    words = _TOKEN.findall(unicodedata.normalize("NFKC", str(decoded)).lower().replace("’", "'"))
    if len(words) < (least := max(_FEWEST_TOKENS, 10 * (context + 1))):
        raise InputError(
            f"{path} is too short: it has {plural(len(words), 'token')} (words and marks), and "
            f"holding out a tenth takes at least {least:,}"
        )
    split = len(words) - len(words) // 10
    commonest = Counter(words[:split]).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(commonest, start=1)}
    tokens = torch.tensor([numbers.get(word, 0) for word in words])
    held_out = tokens[split:].unfold(0, context + 1, context)
    return Text(
        tokens[:split], held_out[:: math.ceil(held_out.numel() / _MOST_SCORED)], len(numbers)
    )


def train_transformers(
    models: Sequence[Transformer], text: Text, steps: int, device: torch.device, progress: Progress
) -> Iterator[tuple[Transformer, float]]:
    """Each run's held-out loss. Every model has one seed before any has its second."""
    tokens = SEQUENCES * text.held_out.shape[1]
    for model in models:
        per_token = 4 * model.vocabulary + model.layers * 4 * (3 * model.width + model.hidden_units)
        require_memory("--train", 4 * (4 * model.parameters + tokens * per_token), device)
    runs = [(model, seed) for seed in SEEDS for model in models]

    def show(run: int, step: int) -> None:
        progress("Training steps", run * steps + step, len(runs) * steps)

    for run, (model, seed) in enumerate(runs):
        with torch.random.fork_rng(devices=[]):  # on the CPU, so that a GPU starts from the same
            torch.default_generator.manual_seed(seed)
            network = _initialised(Network(model, common_head_width(models)), model).to(device)
        _train(network, min(0.01, 0.64 / model.width), text, steps, seed, partial(show, run))
        with torch.no_grad():
            parts = text.held_out.split(SEQUENCES)
            total = sum(float(_loss(network, part)) * len(part) for part in parts)
        yield model, total / len(text.held_out)


def _initialised(network: Network, model: Transformer) -> Network:
    """What each block adds shrinks with depth, as in GPT-2, so that deep stacks start as well."""
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.Embedding) or module is network.head:
                module.weight.normal_(std=0.02)
        for name, parameter in network.blocks.named_parameters():
            if name.split(".")[1] in ("out", "down"):
                parameter.div_(math.sqrt(2 * model.layers))
    return network


def _train(
    network: Network, rate: float, text: Text, steps: int, seed: int, show: Callable[[int], None]
) -> None:
    """A seed gives every shape the same batches."""
    sequences = text.train.unfold(0, text.held_out.shape[1], 1)
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(network.parameters(), rate, fused=True)
    for step in range(steps):
        if step % 10 == 0:
            show(step)
        warm_up, cosine = (
            min(10 * (step + 1) / steps, 1),
            (1 + math.cos(math.pi * step / steps)) / 2,
        )
        optimizer.param_groups[0]["lr"] = rate * warm_up * cosine
        batch = sequences[torch.randint(len(sequences), (SEQUENCES,), generator=generator)]
        optimizer.zero_grad()
        _loss(network, batch).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()


def _loss(network: Network, sequences: Tensor) -> Tensor:
    sequences = sequences.to(network.head.weight.device)
    return F.cross_entropy(network(sequences[:, :-1]).flatten(0, 1), sequences[:, 1:].flatten())
