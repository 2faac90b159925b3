"""Protenix's own command line, after making up in $PROTENIX_ROOT_DIR all that it would download.

That is its chemical components, two tables that only training reads, and its tiny model's weights.
"""

import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from biotite.interface.rdkit import to_mol
from biotite.structure import info
from biotite.structure.io import pdbx
from inputs import randomise
from protenix.data.constants import PRO_STD_RESIDUES
from protenix.model.modules import primitives
from protenix.model.protenix import Protenix
from protenix.model.triangular import layers
from rdkit import Chem
from runner import batch_inference

MODEL = "protenix_tiny_default_v0.5.0"


def component(residue):
    """Its entry in the chemical component dictionary, from biotite's copy."""
    block = pdbx.CIFBlock()
    for name in ("chem_comp", "chem_comp_atom", "chem_comp_bond"):
        rows = info.get_from_ccd(name, residue)
        columns = {key: rows[key].as_array(str) for key in rows}
        if name == "chem_comp_atom":  # That copy leaves out the atoms' other names.
            columns = dict.fromkeys(("pdbx_component_atom_id", "alt_atom_id"), columns["atom_id"]) | columns
        block[name] = pdbx.CIFCategory(columns)
    return block


def molecule(residue):
    atoms = info.residue(residue)
    made = to_mol(atoms)
    Chem.SanitizeMol(made)
    made.atom_map = {str(name): index for index, name in enumerate(atoms.atom_name)}
    made.name, made.sanitized, made.ref_conf_id, made.ref_conf_type = residue, True, 0, "idea"
    made.ref_mask = np.ones(len(atoms), bool)
    return made


def write_common(folder):
    folder.mkdir(parents=True)
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    components = pdbx.CIFFile({residue: component(residue) for residue in PRO_STD_RESIDUES})
    components.write(folder / "components.cif")
    molecules = {residue: molecule(residue) for residue in PRO_STD_RESIDUES}
    (folder / "components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(molecules))
    for name in ("obsolete_release_date.csv", "clusters-by-entity-40.txt"):
        (folder / name).touch()


def write_checkpoint(folder):
    folder.mkdir(parents=True)
    with mock.patch.multiple(batch_inference, download_inference_cache=mock.Mock(), InferenceRunner=Protenix):
        model = batch_inference.get_default_runner(model_name=MODEL)
    weights = randomise(model).bfloat16().state_dict()  # Even so it is 220 MB. The command loads float32.
    torch.save({"model": weights}, folder / f"{MODEL}.pt")


if __name__ == "__main__":
    root = Path(os.environ["PROTENIX_ROOT_DIR"])
    # SciPy takes most of the run to draw initial weights, which the checkpoint then replaces.
    layers.trunc_normal_init_ = primitives.trunc_normal_init_ = lambda *arguments, **options: None
    write_common(root / "common")
    write_checkpoint(root / "checkpoint")
    batch_inference.protenix_cli()
