"""A custom call's attributes with their element types, which a typed handler checks. In XLA: BuildAttributesMap."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from hlow.errors import ParseError, Source
from hlow.frontends import literals
from hlow.frontends.lexer import without_comments
from hlow.frontends.mlir.attributes import AttributeParser
from hlow.frontends.mlir.tree import Dense
from hlow.ir import Shape
from hlow.ir.dtypes import F64, S64


def typed_attributes(text: str) -> dict[str, Any] | None:
    """An MLIR dictionary, in which numbers and dense arrays are NumPy's; None if the text is not one."""
    try:
        parser = _TypedParser(Source("backend_config", text))
        parser.stop_sharing()  # other parsers read the same text without its types
        return parser.dictionary()
    except (ParseError, OverflowError):
        return None


class _TypedParser(AttributeParser):
    def _entry(self) -> tuple[str, Any]:
        name, value = super()._entry()
        if isinstance(value, Dense):
            return name, np.broadcast_to(value.values, value.shape.dims)
        return name, np.bool_(value) if isinstance(value, bool) else value

    def config(self) -> Any:
        return self.dictionary()

    def _number(self, found: re.Match[str]) -> Any:
        value, dtype = self._number_and_type(found)
        dtype = dtype or (F64 if isinstance(value, float) else S64)
        return np.array(value).astype(dtype.numpy)[()]  # MLIR's integers have no sign, so `255 : i8` is -1

    def _array(self) -> Any:
        self.expect("<")
        dtype, start = self._element("an element type"), self.pos
        end = self.text.find(">", start)
        self.move_to(len(self.text) if end < 0 else end)
        self.expect(">")
        elements = without_comments(self.text[start:end]).strip().removeprefix(":")
        shape = Shape(dtype, [elements.count(",") + 1 if elements else 0])
        return literals.parse_array(f"[{elements}]", shape, self.span(start))
