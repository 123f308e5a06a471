"""Where a chart's text goes, so that none overprints another or leaves the chart."""

from collections.abc import Iterable
from dataclasses import dataclass

FONT_PX = 12
_GAP_PX = 3
_NARROW = frozenset(" .,:;'|!()/-fijlrtI")
_WIDE = frozenset("%@&mwMW…")


def width_px(text: str, font_px: float = FONT_PX) -> float:
    """Bound a text's width from above. The reader's font is unknown, so this allows for the widest common one."""

    def ems(letter: str) -> float:
        if letter in _WIDE or ord(letter) > 0x2E7F:  # from there on, scripts are full-width
            return 1.02
        return 0.42 if letter in _NARROW else 0.79 if letter.isupper() or letter in "+=<>#~" else 0.64

    return font_px * sum(map(ems, text))


def shortened(text: str, room_px: float, font_px: float = FONT_PX) -> str:
    """Cut a text to fit, with an ellipsis."""
    text = text[: int(room_px)]
    if width_px(text, font_px) <= room_px:
        return text
    while text and width_px(text + "…", font_px) > room_px:
        text = text[:-1]
    return text + "…"


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def touches(self, other: "Box") -> bool:
        across = self.left < other.right + _GAP_PX and other.left < self.right + _GAP_PX
        return across and self.top < other.bottom and other.top < self.bottom

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom


@dataclass(frozen=True)
class Label:
    """A text that starts or ends at `x`, on the baseline `y`."""

    x: float
    y: float
    text: str
    anchor: str = "start"

    @property
    def box(self) -> Box:
        width = width_px(self.text)
        left = self.x - width * {"start": 0, "middle": 0.5, "end": 1}[self.anchor]
        return Box(left, self.y - FONT_PX, left + width, self.y + 4)


def around(x: float, y: float, text: str) -> list[Label]:
    """List the places for a point's label, best first."""
    offsets = ((9, -6, "start"), (-9, -6, "end"), (9, 16, "start"), (-9, 16, "end"), (0, -10, "middle"))
    return [Label(round(x + dx, 1), round(y + dy, 1), text, anchor) for dx, dy, anchor in offsets]


def place(choices: Iterable[list[Label]], frame: Box, taken: Iterable[Box] = ()) -> list[Label]:
    """Give each text the first of its places that is free and inside the frame. One with no room is left out."""
    boxes, placed = list(taken), []
    for places in choices:
        for label in places:
            box = label.box
            if frame.holds(box) and not any(map(box.touches, boxes)):
                boxes.append(box)
                placed.append(label)
                break
    return placed
