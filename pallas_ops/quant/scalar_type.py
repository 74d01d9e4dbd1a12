"""Descriptions of number formats that may be narrower than a byte, with vLLM's ids."""

import enum
import numbers
from dataclasses import dataclass
from typing import Self

from pallas_ops.runtime import Check


class NanRepr(enum.IntEnum):
    NONE = 0
    IEEE = 1
    ALL_ONES = 2


# The width of each field in an id, from the lowest bit up.
_FIELDS = {"exponent": 8, "mantissa": 8, "signed": 1, "bias": 32, "finite_only": 1, "nan_repr": 8}


@dataclass(frozen=True, repr=False)
class ScalarType:
    """A number format. `po.scalar_types` has the usual ones.

    Attributes:
      exponent: Exponent bits, and 0 for an integer.
      mantissa: Fraction bits, or an integer's bits other than the sign.
      bias: A value is what is stored less this. It is not the bias of the exponent.
      finite_only: A float without infinities.
      nan_repr: 0 for no NaN, 1 for IEEE's, 2 for only the pattern of all ones. Integers have 1.
    """

    exponent: int
    mantissa: int
    signed: bool
    bias: int = 0
    finite_only: bool = False
    nan_repr: int = NanRepr.IEEE

    def __post_init__(self) -> None:
        check = Check("ScalarType")
        for name, most in ("exponent", 255), ("mantissa", 255), ("nan_repr", max(NanRepr).value):
            value = check.integer(name, getattr(self, name))
            check.that(0 <= value <= most, name, f"be from 0 to {most}", value)
            object.__setattr__(self, name, value)
        for name in "signed", "finite_only":
            object.__setattr__(self, name, check.flag(name, getattr(self, name)))
        object.__setattr__(self, "bias", check.integer("bias", self.bias))

    @classmethod
    def from_id(cls, id: int) -> Self:
        is_id = isinstance(id, numbers.Integral) and 0 <= id < 2 ** sum(_FIELDS.values())
        Check("ScalarType").that(is_id, "id", "be the id of a type", id)
        fields, rest = {}, int(id)
        for name, width in _FIELDS.items():
            rest, fields[name] = divmod(rest, 2**width)
        exponent, mantissa, signed, bias, finite_only, nan_repr = fields.values()
        bias -= 2**32 * (bias >= 2**31)
        return cls(exponent, mantissa, bool(signed), bias, bool(finite_only), nan_repr)

    @property
    def id(self) -> int:
        """The type's fields packed into one integer, which needs 64 bits."""
        id = 0
        for name, width in reversed(_FIELDS.items()):
            id = id << width | getattr(self, name) % 2**width
        return id

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + self.signed

    def is_integer(self) -> bool:
        return self.exponent == 0

    def is_floating_point(self) -> bool:
        return self.exponent > 0

    def is_ieee_754(self) -> bool:
        return self.nan_repr == NanRepr.IEEE and self.has_infs()

    def has_infs(self) -> bool:
        return self.is_floating_point() and not self.finite_only

    def has_nans(self) -> bool:
        return self.nan_repr != NanRepr.NONE

    def max(self) -> int | float:
        """The largest finite value."""
        if self.is_integer():
            return 2**self.mantissa - 1 - self.bias
        top = 2 ** (self.exponent - 1) - self.is_ieee_754()
        steps_below_two = 2 if self.nan_repr == NanRepr.ALL_ONES else 1
        return (2 - steps_below_two * 2.0**-self.mantissa) * 2.0**top

    def min(self) -> int | float:
        if self.is_integer():
            return -(2**self.mantissa) * self.signed - self.bias
        return -self.max() if self.signed else 0.0

    def __str__(self) -> str:
        if self.is_integer():
            bias = f"b{self.bias}" if self.bias else ""
            return f"{'' if self.signed else 'u'}int{self.size_bits}{bias}"
        suffix = "" if self.is_ieee_754() else "f" * self.finite_only + "n" * self.has_nans()
        return f"float{self.size_bits}_e{self.exponent}m{self.mantissa}{suffix}"

    def __repr__(self) -> str:
        return f"ScalarType.{self}"


class scalar_types:
    """The usual formats. GPTQ's symmetric weights are `uint4b8` or `uint8b128`, AWQ's `uint4`."""

    int4 = ScalarType(0, 3, True)
    int8 = ScalarType(0, 7, True)
    uint4 = ScalarType(0, 4, False)
    uint8 = ScalarType(0, 8, False)
    uint2b2 = ScalarType(0, 2, False, bias=2)
    uint3b4 = ScalarType(0, 3, False, bias=4)
    uint4b8 = ScalarType(0, 4, False, bias=8)
    uint8b128 = ScalarType(0, 8, False, bias=128)
    float4_e2m1f = ScalarType(2, 1, True, finite_only=True, nan_repr=NanRepr.NONE)
    float6_e2m3f = ScalarType(2, 3, True, finite_only=True, nan_repr=NanRepr.NONE)
    float6_e3m2f = ScalarType(3, 2, True, finite_only=True, nan_repr=NanRepr.NONE)
    float8_e4m3fn = ScalarType(4, 3, True, finite_only=True, nan_repr=NanRepr.ALL_ONES)
    float8_e5m2 = ScalarType(5, 2, True)
    float16 = float16_e5m10 = ScalarType(5, 10, True)
    bfloat16 = float16_e8m7 = ScalarType(8, 7, True)
