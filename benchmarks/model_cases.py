"""The cases and baselines of the model and training modes. Without PyTorch, so that --help is quick."""

from dataclasses import dataclass

DIRECTIONS = ("outgoing", "incoming")
ERROR_BOUNDS = {"bfloat16": 4.3e-3, "autocast": 4.3e-3, "mixed": 4.3e-3, "float32": 9e-4, "ieee": 2e-6}
PRECISIONS = tuple(ERROR_BOUNDS)
FORMS = {"dropout": "x + dropout_mask * update", "residual": "x + update", "alone": "the update alone"}
USUAL_FORMS = ("dropout", "alone")
DROPOUT_RATE = 0.25
GRADIENT_ERROR_BOUND = 1.5e-2
BASELINE_ERROR_BOUND = 0.1  # Baselines never promised our bounds. Rounding cannot explain more than this.
SLOW_SHARE = 0.2  # For PyTorch, whose calls are long and steady enough that a few will do.


@dataclass(frozen=True)
class Baseline:
    name: str  # In the tables.
    function: str  # As "module:name". It takes cuEquivariance's arguments, and gives the update alone.
    package: str | None = None  # What must be installed. Its version is saved with the results.
    budget_share: float = 1.0  # Of the time that each clock allows a contender.
    # Its fastest `precision` under autocast, which no model passes yet.
    autocast_precision: str | None = None
    own_sum: bool = False  # The function takes trimul's `residual` and `dropout_mask` too.
    by_default: bool = True  # Otherwise it serves few of the cases, and runs only when it is named.


BASELINES = {  # By their names on the command line.
    "pytorch": Baseline("PyTorch", "benchmarks.formula:update", budget_share=SLOW_SHARE),
    "cuequivariance": Baseline(
        "cuEquivariance",
        "cuequivariance_torch:triangle_multiplicative_update",
        "cuequivariance_torch",
        autocast_precision="bfloat16",
    ),
    "esm": Baseline("esm's fused", "benchmarks.rivals:esm_fused", "esm", own_sum=True, by_default=False),
    "flashpairformer": Baseline(
        "FlashPairformer",
        "benchmarks.rivals:flash_pairformer",
        "opendde_kernel",
        own_sum=True,
        by_default=False,
    ),
}


@dataclass(frozen=True)
class ModelCase:
    """x is [1, n, n, dim], and the hidden width is dim too."""

    n: int
    dim: int
    precision: str
    direction: str = "outgoing"
    biases: bool = False  # On all four linear layers. The norms always have theirs.
    backward: bool = False
    form: str = "alone"

    @property
    def dtype(self) -> str:
        """That of x and of both masks."""
        return "bfloat16" if self.precision in ("bfloat16", "mixed") else "float32"

    @property
    def weight_dtype(self) -> str:
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    @property
    def autocast(self) -> bool:
        return self.precision in ("autocast", "mixed")

    @property
    def dropout_shape(self) -> tuple[int, ...]:
        """Boltz's in its precision, and otherwise that of OpenFold's descendants."""
        return (1, self.n, 1, 1) if self.precision == "autocast" else (1, 1, self.n, self.dim)

    @property
    def label(self) -> str:
        extras = "-biases" * self.biases + f"-{self.form}" * (self.form != "alone")
        return f"N{self.n}-C{self.dim}-{self.precision}-{self.direction}{extras}"

    @property
    def error_bound(self) -> float:
        return GRADIENT_ERROR_BOUND if self.backward else ERROR_BOUNDS[self.precision]


MODEL_SIZES = (
    (256, 128),
    (512, 128),
    (768, 128),
    (1001, 128),
    (2048, 128),
    (512, 256),
    (1024, 256),
    (512, 384),
    (512, 512),
    (512, 64),
)
IEEE_SIZES = ((512, 128),)
TRAINING_SIZES = ((384, 128), (768, 128), (384, 256), (384, 384), (384, 512))
CASES = {
    "model": [
        ModelCase(n, dim, precision, direction, form=form)
        for form in FORMS
        for precision in PRECISIONS
        for direction in DIRECTIONS
        for n, dim in (IEEE_SIZES if precision == "ieee" else MODEL_SIZES)
    ],
    "training": [
        ModelCase(n, dim, precision, biases=biases, backward=True, form=form)
        for form in FORMS
        for precision, biases in (
            ("bfloat16", False),
            ("bfloat16", True),
            ("autocast", False),
            ("mixed", False),
        )
        for n, dim in TRAINING_SIZES
    ],
}
