"""Boltz's own command line, after making up in ./cache all that it would download.

That is its molecules, and a narrow Boltz-2 with random weights.
"""

import pickle
from dataclasses import asdict
from pathlib import Path

import pytorch_lightning
import torch
from boltz import main as defaults
from boltz.data import const
from boltz.model.models.boltz2 import Boltz2
from omegaconf import OmegaConf
from rdkit import Chem
from rdkit.Chem import AllChem


def write_molecules(folder):
    folder.mkdir(parents=True)
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for residue in const.canonical_tokens:
        molecule = Chem.MolFromSequence(const.prot_token_to_letter[residue].replace("X", "A"))
        AllChem.EmbedMolecule(molecule, randomSeed=1)
        molecule.GetConformer().SetProp("name", "Computed")
        for atom in molecule.GetAtoms():
            atom.SetProp("leaving_atom", "0")
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
        with open(folder / f"{residue}.pkl", "wb") as file:
            pickle.dump(molecule, file)


def settings():
    """The command fixes the depth of the trunk and of the MSA module. Every other stack has one block."""

    def one_block(*stacks):
        return {f"{stack}_{key}": value for stack in stacks for key, value in (("depth", 1), ("heads", 2))}

    widths = {
        "atom_s": 16,
        "atom_z": 8,
        "token_s": 32,
        "token_z": 32,
        "atom_feature_dim": 388,
        "num_bins": 64,
    }
    fixed = {
        "msa_args": asdict(defaults.MSAModuleArgs()),
        "pairformer_args": asdict(defaults.PairformerArgsV2()),
        "diffusion_process_args": asdict(defaults.Boltz2DiffusionParams()),
    }
    training = {"max_lr": 1.0, "weight_decay": 0.0, "recycling_steps": 0, "diffusion_multiplicity": 1}
    unused = {"training_args": OmegaConf.create(training), "validation_args": {}, "diffusion_loss_args": {}}
    diffusion = one_block("atom_encoder", "token_transformer", "atom_decoder")
    confidence = {"num_blocks": 1, "num_heads": 2, "dropout": 0.0, "v2": True}
    stacks = {
        "embedder_args": one_block("atom_encoder"),
        "template_args": {"template_dim": 16, "template_blocks": 1},
        "score_model_args": diffusion | {"conditioning_transition_layers": 1},
        "confidence_model_args": {"pairformer_args": confidence, "confidence_args": {}},
    }
    switches = {
        "use_templates": True,
        "use_templates_v2": True,
        "alpha_pae": 1.0,
        "validate_structure": False,
    }
    return widths | fixed | unused | stacks | switches


@torch.no_grad()
def write_cache(cache):
    write_molecules(cache / "mols")
    for name in ("mols.tar", "boltz2_aff.ckpt"):  # The command only looks whether they are there.
        (cache / name).touch()
    torch.manual_seed(0)
    model = Boltz2(**settings())
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2 and parameter.count_nonzero() == 0:  # It would hide all before it.
            parameter.normal_(std=(1.0 if "tri_mul" in name else 0.3) / parameter.shape[1] ** 0.5)
    checkpoint = {
        "pytorch-lightning_version": pytorch_lightning.__version__,
        "hyper_parameters": dict(model.hparams),
        "state_dict": model.state_dict(),
    }
    torch.save(checkpoint, cache / "boltz2_conf.ckpt")


if __name__ == "__main__":
    write_cache(Path("cache"))
    defaults.cli()
