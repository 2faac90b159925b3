"""OpenFold3's own command line, after making up ./random.pt for the model that ./runner.yml describes.

Without its MSA server and its templates, the command needs no other file.
"""

from pathlib import Path

import torch
import yaml
from inputs import randomise
from openfold3.entry_points.experiment_runner import skip_random_init
from openfold3.projects.of3_all_atom.model import OpenFold3
from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry
from openfold3.run_openfold import cli


def write_checkpoint(path, update):
    with skip_random_init():
        model = OpenFold3(OF3ProjectEntry().get_model_config_with_update(ModelUpdate(**update)))
    torch.save(randomise(model).state_dict(), path)


if __name__ == "__main__":
    write_checkpoint("random.pt", yaml.safe_load(Path("runner.yml").read_text())["model_update"])
    cli()
