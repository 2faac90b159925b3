"""Write the files in format-2/. It must import the trimul of commit 7e90065.

It is the record of how they were made. Writing them again with later code would defeat their purpose.
"""

import sys
from pathlib import Path

import torch
from write_format_1 import new_layer, write_case, write_program


def main(folder):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    layer = new_layer("incoming", bias=True, eps=0.1)
    write_program(folder / "update_saving_2.pt2", layer, gradients=True)
    write_case(folder / "update_saving_2", layer, gradients=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
