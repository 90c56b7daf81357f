"""The kinds of value that an op's attributes hold. Every value but a literal is hashable."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from hlow.ir.records import NamedTuple, dataclass
from hlow.ir.shapes import Dims


class Kind(Enum):
    """How an attribute is held, and how HLO text spells it."""

    INT = auto()  # 3
    FLOAT = auto()  # 0.001
    BOOL = auto()  # true
    WORD = auto()  # a str, written bare: LT
    STRING = auto()  # a str, written in quotes; bytes that are not UTF-8 are held as surrogate escapes
    INTS = auto()  # Dims: {0,1}
    WORDS = auto()  # tuple[str, ...]: {highest,highest}
    GROUPS = auto()  # tuple[Dims, ...]: {{0,1},{2,3}}
    SHAPES = auto()  # tuple[AnyShape, ...]: {f32[2,3]{0,1}, s32[]}
    SLICE = auto()  # tuple[Range, ...]: {[0:4:2], [1:3]}
    PADDING = auto()  # tuple[Padding, ...]: 0_1_0x2_2_1
    WINDOW = auto()  # tuple[WindowAxis, ...]: {size=3x3 stride=2x2 pad=1_1x1_1}
    DIM_LABELS = auto()  # ConvAxes: b01f_01io->b01f
    ALIASING = auto()  # tuple[Alias, ...]: {{0}: (1, {})}
    CONFIG = auto()  # a STRING, or a Config: {uplo = 76 : ui8}
    SHARDING = auto()  # Sharding: {devices=[2,1]0,1}
    BATCH = auto()  # an INT, which XLA holds among its frontend attributes
    COMPUTATION = auto()  # Computation: %name
    COMPUTATIONS = auto()  # tuple[Computation, ...]: {%a, %b}
    OPAQUE = auto()  # a hashable object that a back end made, written as its str in quotes and never read back
    INLINE = auto()  # written between the op's parentheses: a parameter's number, a constant's ndarray


# Of the kinds that hold one plain value.
PYTHON_TYPES: dict[Kind, type | tuple[type, ...]] = {
    Kind.INT: int,
    Kind.FLOAT: (float, int),
    Kind.BOOL: bool,
    Kind.WORD: str,
    Kind.STRING: str,
    Kind.CONFIG: str,
}
REQUIRED: Any = object()

# How a custom call is called, in the order of StableHLO's numbers for them.
API_VERSIONS = (
    "API_VERSION_UNSPECIFIED",
    "API_VERSION_ORIGINAL",
    "API_VERSION_STATUS_RETURNING",
    "API_VERSION_STATUS_RETURNING_UNIFIED",
    "API_VERSION_TYPED_FFI",
)


@dataclass(frozen=True)
class Attr:
    """One attribute of an op. A WORD's `choices`, if given, are all that it may be."""

    kind: Kind
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()
    is_always_printed: bool = False  # since XLA would not read its absence as the default


class Range(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    low: int
    high: int
    interior: int = 0


class WindowAxis(NamedTuple):
    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False

    def positions(self, length: int) -> int:
        """How many places the window takes along an axis of this length."""
        padded = self.low + self.high + (length and (length - 1) * self.base_dilation + 1)
        extent = self.size and (self.size - 1) * self.window_dilation + 1
        return 0 if padded <= 0 or extent > padded else (padded - extent) // self.stride + 1


# What HLO text calls the parts of a WindowAxis.
WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


class ConvAxes(NamedTuple):
    """Which axis of a convolution's input, kernel and output plays which part."""

    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input: int
    kernel_output: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims

    @staticmethod
    def from_labels(*arrays: Sequence[str]) -> ConvAxes | None:
        """From the labels of the three arrays, such as b01f, 01io and b01f. None unless each axis is named once."""
        fields: list[Any] = []
        for labels, letters in zip(arrays, ("bf", "io", "bf")):
            spatial = [str(d) for d in range(len(labels) - 2)]
            if sorted(labels) != sorted([*letters, *spatial]):
                return None
            fields += [*map(labels.index, letters), tuple(map(labels.index, spatial))]
        return ConvAxes(*fields)


class Alias(NamedTuple):
    """The result at tuple path `output` shares memory with operand `operand` at `path`."""

    output: Dims
    operand: int
    path: Dims


@dataclass(frozen=True)
class Config:
    """A custom call's named attributes: MLIR's text for the dictionary, and what it means.

    A value is a bool, int, float or str, a tuple of values, or a Config.
    """

    text: str
    items: tuple[tuple[str, Any], ...]

    def as_dict(self) -> dict[str, Any]:
        return {name: value.as_dict() if isinstance(value, Config) else value for name, value in self.items}
