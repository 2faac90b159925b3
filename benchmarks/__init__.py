"""Time trimul beside its peers. The scripts are run.py, targets.py, long.py, blocks.py and jobs.py.

Each script puts the checkout's root on the path. There it finds this package, and a peer finds task, utils
and reference.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))  # Use the checkout's trimul, installed or not.
