"""Write the files in format-1/. It needs Boltz, and must import the trimul of commit c227a46.

It is the record of how they were made. Writing them again with later code would defeat their purpose.
"""

import copy
import sys
from pathlib import Path

import torch
from boltz.model.layers.triangular_mult import TriangleMultiplicationIncoming
from torch import nn

import trimul

DIM, HIDDEN = 24, 16


class Adding(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, mask):
        bound = None if x.dtype == torch.float64 else 2**26  # The expected result needs none.
        return self.layer(x, mask, add_to_input=True, max_workspace_bytes=bound)


class Control(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask[..., None]


@torch.no_grad()
def randomised(module):
    for name, parameter in module.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.normal_(float(name.endswith("weight")), 0.2)
    return module


def new_layer(direction, **options):
    return randomised(trimul.TriangleMultiplication(DIM, HIDDEN, direction, **options))


def draw(n):
    return torch.randn(1, n, n, DIM), (torch.rand(1, n, n) < 0.75).float()


def write_case(path, module, gradients=False):
    """An input, and what `module` makes of it in float64."""
    (x, mask), module = draw(5), copy.deepcopy(module).double()
    leaves = {"x": x.double().requires_grad_(gradients), **dict(module.named_parameters())}
    with torch.set_grad_enabled(gradients):
        y = module(leaves["x"], mask.double())
    case = {"x": x, "mask": mask, "y": y.detach().float()}
    if gradients:
        case["upstream"] = torch.randn_like(x)
        y.backward(case["upstream"].double())
        case["gradients"] = {name: leaf.grad.float() for name, leaf in leaves.items()}
    torch.save(case, path.with_suffix(".case.pt"))


def write_program(path, module, gradients=False):
    n = torch.export.Dim("n")
    with torch.set_grad_enabled(gradients):
        program = torch.export.export(module, draw(3), dynamic_shapes=[{1: n, 2: n}] * 2)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of source files.
    torch.export.save(program, path)


def main(folder):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)

    layer = new_layer("outgoing", bias=True)
    torch.save(layer.state_dict(), folder / "state_dict.pt")
    write_case(folder / "state_dict", layer)

    boltz = randomised(TriangleMultiplicationIncoming(DIM))
    trimul.patch(boltz, precision="ieee")
    for name, module in {"module": new_layer("incoming", eps=0.1, precision="ieee"), "boltz": boltz}.items():
        torch.save(module, folder / f"{name}.pt")
        write_case(folder / name, module)

    for name, module in {
        "update": new_layer("incoming", bias=True, eps=0.1),
        "add_update": Adding(new_layer("outgoing", precision="ieee")),
        "update_saving": new_layer("incoming", bias=True, eps=0.1),
    }.items():
        write_program(folder / f"{name}.pt2", module, gradients=name == "update_saving")
        write_case(folder / name, module, gradients=name == "update_saving")
    write_program(folder / "control.pt2", Control(DIM, 2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
