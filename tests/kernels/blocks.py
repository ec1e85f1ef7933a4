"""Calls of residual networks: a stem, equal blocks and a head."""

from dataclasses import replace

import torch

from fusedmlp.kernels.chain import ADD, SKIP, Activation, Call, Chain, Layer, Norm

LAYER, RMS = Norm("layer", 1e-5, True, True), Norm("rms", 1e-6)
# The steps after the stem, and after each layer of a block. "act" is a real activation.
BLOCKS = {
    "pre-norm": (LAYER, "skip norm", ["act", "add skip norm"]),
    "post-norm": (RMS, "act skip", ["act", "add norm skip"]),
    "bro": (LAYER, "norm act skip", ["norm act", "norm add skip"]),
    "one layer": (None, "act skip", ["act add skip"]),
    "resnet": (None, "act skip", ["act", "add act skip"]),
    "norm last": (replace(LAYER, scale=False, shift=False), "skip", ["act norm add skip"]),
}


def layer(inputs, outputs, words, norm, activation):
    steps = {"act": activation, "norm": norm, "skip": SKIP, "add": ADD}
    return Layer(inputs, outputs, steps=tuple(steps[word] for word in words.split()))


def residual_call(
    block, width, blocks, dtype, *, activation="relu", head=3, training=True, autocast=False
):
    """Without a head, the chain ends in its last block."""
    norm, stem, body = BLOCKS[block]
    words = body * blocks
    words[-1] = words[-1].replace("skip", "")
    after = Activation(activation, 0.5, 20.0)
    layers = [layer(9, width, stem, norm, after)]
    layers += [layer(width, width, each, norm, after) for each in words]
    chain = Chain((*layers, *[Layer(width, head)] * bool(head)))
    wanted = (training,) * len(chain.parameters)
    return Call(chain, dtype, dtype, torch.float32 if autocast else dtype, False, training, wanted)
