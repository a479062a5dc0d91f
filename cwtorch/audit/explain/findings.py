"""What is wrong with an edit, and where: its blocked roles, grouped by the way in which they fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from cwtorch.audit.explain import phrases
from cwtorch.audit.explain.motion import motion_of
from cwtorch.audit.explain.pixels import Flags, Look, Numbers, Pixels, connected, grown
from cwtorch.audit.explain.scene import Margin, Scene
from cwtorch.audit.explain.steps import Step, tone_step
from cwtorch.audit.verdict import Verdict
from cwtorch_kernels.adaptive.reference import COARSE, COLOUR, INVENTED, LOST, POSITION

Kind = Literal[
    "moved", "brighter", "darker", "colour", "lost detail", "invented detail", "texture", "content", "rim", "everywhere"
]
MOST_FINDINGS, MOST_STEPS = 12, 3
EVERYWHERE = 0.75
"""The share of the audited pixels that blocked roles must cover for the edit to have changed everything."""
GREY = 0.3
"""An area that keeps less than this share of its saturation has lost its colour."""
LARGE_PART = 0.15
"""A part with this share of the picture pulls a fit, and so leaves errors all over it."""
LEAST_MOVE, MOVE_EXPLAINED = 0.5, 0.3
"""A part has moved if it is by this many pixels, and if that accounts for this share of the misfit around it."""
_SITS = ("further left", "further right", "higher", "lower")


@dataclass(frozen=True)
class Finding:
    """Neighbouring blocked roles that fail in one way. Its sizes are measured on the pixels where the error is largest.

    Attributes:
        place: where it is, in words or by the roles' own names.
        box: left, top, right and bottom, in the edit's pixels. That of a moved part may take in roles that pass.
        cost: the largest of its roles' costs.
        shift: for "moved", the pixels right and down against the rest of the picture; otherwise None.
        change: the mean of edit − witness in each channel, as a share of the range.
        detail: the contrast of the edit's detail over the witness's.
    """

    kind: Kind
    text: str
    place: str
    roles: list[int]
    box: tuple[int, int, int, int]
    cost: float
    shift: tuple[float, float] | None
    change: tuple[float, ...]
    detail: float


def _tone_kind(look: Look) -> Kind:
    light = look.change.mean()
    return "colour" if np.ptp(look.change) > abs(light) else "brighter" if light > 0 else "darker"


def _kind(look: Look, largest: int | None) -> Kind:
    """`largest` is the adaptive loss's largest kind of error, which sees what a codec's noise hides in the pixels."""
    if largest is None:
        is_tone, is_lost, is_invented = look.uniform > 0.5, look.detail < 0.7, look.detail > 1.4
    else:
        is_tone = largest == COLOUR or (largest == COARSE and look.uniform > 0.25) or look.uniform > 0.7
        is_lost, is_invented = largest == LOST or look.detail < 0.5, largest == INVENTED or look.detail > 2
    is_far = np.abs(look.change).max() > 0.08
    if is_lost and (look.uniform < 0.5 or (not is_far and (largest == LOST or look.detail < 0.5))):
        return "lost detail"
    if is_far and (look.likeness < 0.6 or not 0.5 < look.detail < 2):
        return "content"
    if is_invented and (largest == INVENTED or look.uniform < 0.5):
        return "invented detail"
    if is_tone or look.saturation < GREY:
        return _tone_kind(look)
    return "content" if look.likeness < 0.4 else "texture"


def _predicate(kind: Kind, look: Look, is_plural: bool) -> str:
    be, have, show = ("are", "have", "show") if is_plural else ("is", "has", "shows")
    if kind == "colour":
        if look.saturation < GREY:
            return f"{have} lost colour"
        return f"{be} {phrases.hue(look.change)} by {phrases.percent(np.ptp(look.change))}"
    if kind in ("brighter", "darker"):
        return f"{be} {kind} by {phrases.percent(look.change.mean())}"
    return {
        "lost detail": f"{have} lost detail",
        "invented detail": f"{have} detail or noise that the source lacks",
        "texture": f"{have} a different texture",
        "content": f"{show} something else",
    }[kind]


class Case(NamedTuple):
    """The fields of an `Explanation` that findings come from. `limit` is the threshold as the costs' dtype has it."""

    scene: Scene
    costs: Tensor
    threshold: float
    limit: float
    role_names: Sequence[str]
    verdict: Verdict | None
    margin: Margin | None


class _Search:
    """Takes findings out of `left`, the flags on the blocked roles that none accounts for yet."""

    def __init__(self, why: Case, pixels: Pixels) -> None:
        self.why, self.scene, self.pixels = why, why.scene, pixels
        self.costs = why.costs[why.scene.witness].double().numpy()
        self.sizes = pixels.role_sums(pixels.keep)
        self.left: Flags = (self.costs > why.limit) & (self.sizes > 0)
        errors = getattr(why.verdict, "errors", None)
        self.excess = None if errors is None else errors.excess[0].cpu().double().numpy()
        self.warp = getattr(why.verdict, "warp", None)
        self.heat = pixels.difference if why.scene.excess is None else pixels.reduced(why.scene.excess)

    def _taken(
        self, roles: Flags, area: Flags, kind: Kind, look: Look, text: str, place: str, shift: Any = None
    ) -> Finding:
        self.left = self.left & ~roles
        return Finding(
            kind=kind,
            text=f"{text[0].upper()}{text[1:]}.",
            place=place,
            roles=np.flatnonzero(roles).tolist(),
            box=self.pixels.box(area),
            cost=float(self.costs[roles].max()),
            shift=None if shift is None else (float(shift[0]), float(shift[1])),
            change=tuple(look.change.tolist()),
            detail=look.detail,
        )

    def _place(self, roles: Flags, area: Flags) -> tuple[str, bool]:
        """The words for a place, and whether they are plural."""
        if not self.scene.roles.is_named or not roles.any():
            return phrases.place(area), False
        worst = np.flatnonzero(roles)[np.argsort(-self.costs[roles], kind="stable")]
        names = [f'"{self.why.role_names[role]}"' for role in worst[: phrases.LISTED]]
        return phrases.listed(names, len(worst)), len(worst) > 1

    def _meeting(self, area: Flags) -> Flags:
        return self.pixels.role_sums(area) > 0

    def _covers_everything(self, roles: Flags) -> bool:
        return bool(roles.sum() > 3 and self.pixels.area_of(roles).sum() > EVERYWHERE * self.pixels.keep.sum())

    def rim(self) -> Iterator[Finding]:
        if self.why.margin is None:
            return
        roles = self.left & np.isin(np.arange(len(self.left)), self.why.margin.roles)
        if roles.any():
            place = (
                "the rim of the mask"
                if getattr(self.why.verdict, "free", None) is None
                else "the rim of the intended edit"
            )
            area = self._hottest(self.pixels.area_of(roles), 0.3)
            yield self._taken(roles, area, "rim", self.pixels.look(area), f"the change spills past {place}", place)

    def _is_half(self, step: Step) -> bool:
        """Whether the rest is a rectangle too, of about the same size. Either has then moved against the other."""
        rest = ~step.area
        return bool(0.35 < rest.mean() < 0.65 and rest[rest.any(1)][:, rest.any(0)].all())

    def _further_from_the_source(self, step: Step) -> Step:
        (height, width), scale = self.pixels.keep.shape, self.pixels.step
        rest = scale * (step.fitted[height // 2, width // 2] - step.size * step.area[height // 2, width // 2])
        if self.warp is not None:
            centre = np.array([self.pixels.width - 1, self.pixels.height - 1, 2]) / 2
            rest = rest + centre[:2] - self.warp[0].cpu().double().numpy() @ centre
        return step.reversed() if np.hypot(*(rest + scale * step.size)) < np.hypot(*rest) else step

    def _part(self, area: Flags) -> tuple[str, bool]:
        return self._place(self.pixels.role_sums(area) > self.sizes / 2, area)

    def _is_largest(self, *kinds: int) -> Flags:
        return np.zeros_like(self.left) if self.excess is None else np.isin(self.excess.argmax(1), kinds)

    def moves(self) -> Iterator[Finding]:
        pixels = self.pixels
        if not self.left.any() or min(pixels.keep.shape) < 8:
            return
        motion, done = motion_of(pixels), np.zeros_like(pixels.keep)
        before, reach = pixels.role_sums(motion.before), motion.shifts.patches.side
        shifted = (pixels.role_sums(motion.after) < 0.5 * before) & (before > 0.1 * pixels.role_sums(pixels.squares))
        shifted &= ~self._is_largest(COLOUR)
        if self.excess is not None:
            shifted |= self.excess[:, POSITION] > 0.7 * self.costs
        for _ in range(MOST_STEPS):
            step = motion.shifts.without(done).step(MOVE_EXPLAINED) if (self.left & shifted).any() else None
            if step is None or np.hypot(*step.size) < LEAST_MOVE:
                break
            if self._is_half(step):
                step = self._further_from_the_source(step)
            elif step.area.mean() > 0.65:
                step = step.reversed()
            bends_the_warp = self.warp is not None and step.area.mean() > LARGE_PART
            roles, area = (
                self.left & shifted & (self._meeting(grown(step.area, reach)) | bends_the_warp),
                step.area & pixels.keep,
            )
            if not roles.any() or not area.any():
                break
            seam = self._meeting(grown(step.area, reach // 2) & grown(~step.area, reach // 2))
            roles |= self.left & seam & (self.costs < 2 * self.costs[roles].max()) & ~self._is_largest(COLOUR)
            (place, is_plural), shift = self._part(step.area), pixels.step * step.size
            way = phrases.moved(shift[0], shift[1], words=_SITS)
            text = f"{place} {'sit' if is_plural else 'sits'} {way} than the rest"
            yield self._taken(roles, step.area, "moved", pixels.look(area), text, place, shift)
            done |= step.area
        shift, place = pixels.step * motion.typical_shift, "the whole picture"
        if not done.any() and self._covers_everything(self.left & shifted) and np.hypot(*shift) > LEAST_MOVE:
            text = f"{place} sits {phrases.moved(shift[0], shift[1], words=_SITS)} than the witness"
            yield self._taken(self.left, pixels.keep, "moved", pixels.look(pixels.keep), text, place, shift)

    def seam(self) -> Iterator[Finding]:
        """A large part with another tone, of which the fitted curves have spread a share over the rest."""
        pixels = self.pixels
        if self.warp is None or not self.left.any() or len(pixels.edited) > 4 or (step := tone_step(pixels)) is None:
            return
        if step.area.mean() > 0.65 or (self._is_half(step) and step.size.sum() < 0):
            step = step.reversed()
        changes, fitted = (
            np.stack([pixels.role_sums(plane) for plane in planes])
            for planes in (pixels.edited - pixels.expected, step.fitted.transpose(2, 0, 1))
        )
        roles = self.left & (np.square(changes - fitted).sum(0) < 0.5 * np.square(changes).sum(0))
        area = step.area & pixels.keep
        if step.area.mean() < LARGE_PART or not roles.any() or not area.any() or np.abs(step.size).max() < 0.01:
            return
        look = pixels.look(area)._replace(change=step.size, saturation=1)
        if not 0.7 < look.detail < 1.4:
            return
        roles |= self.left & (self.costs < np.median(self.costs[roles])) & ~self._is_largest(LOST, INVENTED)
        roles |= self.left & (self.costs < self.costs[roles].max()) & self._is_largest(POSITION)
        kind, (place, is_plural) = _tone_kind(look), self._part(step.area)
        text = f"{place} {_predicate(kind, look, is_plural).replace(' by ', ' than the rest by ')}"
        yield self._taken(roles, step.area, kind, look, text, place)

    def everywhere(self) -> Iterator[Finding]:
        if not self._covers_everything(self.left):
            return
        look = self.pixels.look(self.pixels.keep)
        failing, audited = self.left.sum(), (self.sizes > 0).sum()
        text = f"the edit changes most or all of the picture: {failing} of {audited} audited roles fail"
        if (kind := _kind(look, None)) not in ("texture", "content"):
            text += f", and as a whole it {_predicate(kind, look, False)}"
        yield self._taken(self.left, self.pixels.keep, "everywhere", look, text, "most of the picture")

    def _hottest(self, area: Flags, share: float) -> Flags:
        return np.asarray(area & (self.heat >= share * self.heat[area].max()))

    def _alike(self, kind: Kind, look: Look, largest: int | None, changes: Numbers) -> Flags:
        """The roles that also fail in this way, if not only in this way."""
        alike = self.left.copy()
        if self.excess is not None and largest is not None and kind != "content":
            alike &= self.excess[:, largest] > np.minimum(0.6 * self.costs, self.why.threshold)
        if kind in ("brighter", "darker", "colour") and look.saturation >= GREY:
            alike &= look.change @ changes > 0.5 * np.linalg.norm(look.change) * np.linalg.norm(changes, axis=0)
        return alike

    def areas(self) -> Iterator[Finding]:
        """From the worst role that is left, to its neighbours."""
        pixels = self.pixels
        changes = np.stack([pixels.role_sums(plane) for plane in pixels.edited - pixels.expected])
        while self.left.any():
            worst = int(np.where(self.left, self.costs, -1).argmax())
            first = np.arange(len(self.left)) == worst
            own, largest = pixels.area_of(first), None if self.excess is None else int(self.excess[worst].argmax())
            look = pixels.look(self._hottest(own, 0.5))
            kind = _kind(look, largest)
            alike = first | self._alike(kind, look, largest, changes)
            roles = alike & self._meeting(connected(pixels.area_of(alike), own))
            area = self._hottest(pixels.area_of(roles), 0.4)
            if largest == POSITION:  # no part has moved as a whole, and the map does not show this kind
                area = pixels.area_of(roles)
            # Windows carry an error a little way into the next role, where it may pass for another kind.
            roles |= self.left & self._meeting(grown(area, 4)) & (self.costs < 0.6 * self.costs[worst])
            place, is_plural = self._place(roles, area)
            if largest == POSITION and kind in ("texture", "content"):
                kind, predicate = "moved", f"{'are' if is_plural else 'is'} slightly out of place"
            else:
                predicate = _predicate(kind, look, is_plural)
            yield self._taken(roles, area, kind, look, f"{place} {predicate}", place)


def findings_of(why: Case, pixels: Pixels) -> list[Finding]:
    """Worst first."""
    search = _Search(why, pixels)
    found = [*search.rim(), *search.moves(), *search.seam(), *search.everywhere()]
    found += [finding for _, finding in zip(range(MOST_FINDINGS - len(found)), search.areas(), strict=False)]
    return sorted(found, key=lambda finding: -finding.cost)
