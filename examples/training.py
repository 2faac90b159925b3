"""Train a few of transformers' ESMFold blocks patched and unpatched from one seed, and compare the losses.

The teacher has random weights. The student is a copy with noise in its triangle updates, and is fine-tuned,
under bfloat16 autocast, to give the teacher's pair representation again.
"""

import argparse
import copy
import importlib
import sys
from collections.abc import Sequence

import torch
import transformers
from torch import nn
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

import trimul

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEAD_WIDTH = 32
EXAMPLES = 16
LEARNING_RATE = 3e-4

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The sequence representation, the pair representation, and the mask of residues."""


def build_stack(blocks: int, width: int) -> nn.ModuleList:
    config = TrunkConfig(sequence_state_dim=width, pairwise_state_dim=width, dropout=0.0)
    with torch.device(DEVICE):
        stack = nn.ModuleList(EsmFoldTriangularSelfAttentionBlock(config) for _ in range(blocks))
    # The triangle updates get the largest weights, so that they make up much of the result.
    for name, layer in stack.named_modules():
        if isinstance(layer, nn.Linear):
            gain = 1.0 if "tri_mul" in name else 0.25
            nn.init.normal_(layer.weight, std=gain * layer.in_features**-0.5)
            if layer.bias is not None:
                nn.init.normal_(layer.bias, std=0.02)
    return stack


def with_noise(teacher: nn.ModuleList) -> nn.ModuleList:
    """A fresh student would lower its loss by shrinking its output, which takes few right gradients."""
    student = copy.deepcopy(teacher)
    for name, weight in student.named_parameters():
        if "tri_mul" in name and weight.dim() == 2:
            weight.detach().mul_(0.8).add_(torch.randn_like(weight), alpha=0.6 * weight.shape[1] ** -0.5)
    return student


def draw_inputs(length: int, width: int) -> Inputs:
    """One protein, of which up to a quarter is padding."""
    with torch.device(DEVICE):
        mask = torch.arange(length) < length - torch.randint(length // 4 + 1, (1, 1))
        return torch.randn(1, length, width), torch.randn(1, length, length, width), mask.float()


def predict(stack: nn.ModuleList, inputs: Inputs) -> torch.Tensor:
    sequence, pair, mask = inputs
    with torch.autocast(DEVICE, torch.bfloat16):
        for block in stack:
            sequence, pair = block(sequence, pair, mask)
    # Scaled so that a mean square over all pairs is the mean over those that are not padding.
    return pair * (mask[:, :, None] * mask[:, None, :] / mask.mean())[..., None]


def train(stack: nn.ModuleList, examples: Sequence[tuple[Inputs, torch.Tensor]], steps: int) -> torch.Tensor:
    """The loss at each step, before that step's update."""
    optimiser = torch.optim.Adam(stack.parameters(), LEARNING_RATE, fused=True)
    losses = []
    for step in range(steps):
        inputs, target = examples[step % len(examples)]
        loss = nn.functional.mse_loss(predict(stack, inputs), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--blocks", type=int, default=2, help="the stack's depth")
    parser.add_argument("--length", type=int, default=133, metavar="N", help="residues")
    parser.add_argument("--width", type=int, default=128, help="the pair width (default: ESMFold's 128)")
    parser.add_argument("--tolerance", type=float, default=0.02, help="the largest relative gap that passes")
    args = parser.parse_args(argv)
    if min(args.steps, args.blocks, args.length) < 1:
        parser.error("--steps, --blocks and --length must be at least 1")
    if args.width < 1 or args.width % HEAD_WIDTH:
        parser.error(f"--width must be a positive multiple of {HEAD_WIDTH}")

    torch.manual_seed(0)
    teacher = build_stack(args.blocks, args.width)
    own = with_noise(teacher)
    patched = copy.deepcopy(own)
    layers = trimul.patch(patched)
    with torch.no_grad():
        proteins = [draw_inputs(args.length, args.width) for _ in range(min(EXAMPLES, args.steps))]
        examples = [(inputs, predict(teacher, inputs)) for inputs in proteins]
    card = "CPU"
    if DEVICE == "cuda":
        card = f"{torch.cuda.get_device_name()}; triton {importlib.import_module('triton').__version__}"
    print(f"{card}; torch {torch.__version__}; transformers {transformers.__version__}.")
    print(f"{args.blocks} blocks of width {args.width}, with {layers} triangle updates; N = {args.length}.\n")

    own_losses, losses = (train(stack, examples, args.steps) for stack in (own, patched))
    gaps = (losses - own_losses).abs() / own_losses
    print("| step | unpatched loss | patched loss | relative gap |")
    print("| --: | --: | --: | --: |")
    for step in sorted({1, *range(20, args.steps, 20), args.steps}):
        print(f"| {step} | {own_losses[step - 1]:.5f} | {losses[step - 1]:.5f} | {gaps[step - 1]:.1e} |")
    print(f"\nThe largest relative gap at any step is {gaps.max():.1e}.", flush=True)
    if not gaps.max() <= args.tolerance:  # NaN fails too.
        sys.exit(f"The loss curves part by more than {args.tolerance:g}.")


if __name__ == "__main__":
    main()
