"""What an update costs, for the cost model."""

from ..engine.engine import Engine
from ..memory.codecs import INT4, INT8, Codec
from ..memory.store import device_pieces
from ..planning.cost import EARLY, EXPOSED, FOLDED, LATE, UpdateCost, Work
from . import muon, newton_schulz
from .stepper import Member, Stepper

_JOB_LAUNCHES = 25
_CODEC_LAUNCHES: dict[Codec | None, int] = {INT8: 37, INT4: 66}
"""To unpack and pack one piece."""


def update_cost(engine: Engine, stepper: Stepper | None, *, folds: bool, early: bool, needs_norm: bool) -> UpdateCost:
    """Call as host, once a forward has shown how each weight travels."""
    assert engine.weights is not None
    weights = [weight for weight in engine.weights if weight.is_trainable]
    members = {id(member.parameter): member for member in stepper.members()} if stepper else {}
    part, final, first, uses_device = Work(), Work(), 0.0, False
    ordered, opening = sorted(weights, key=lambda weight: weight.turn), 0
    for weight in ordered:
        member, count = members.get(id(weight.parameter)), weight.host.numel()
        travels = min((source.nbytes for source in weight.sources), default=weight.host.nbytes)
        stored = weight.host.nbytes if weight.store is None else weight.store.data.numel()
        state = stepper.state_bytes(member) if stepper and member else 2 * weight.host.nbytes
        writing = 2 * stored + (travels if weight.store is None and travels != stored else 0)
        sums = stepper is not None and stepper.accumulates and not folds
        kept = weight.host.nbytes if sums else travels
        if stepper is None or member is None or member.route == muon.ADAM:
            each = Work(down=travels, host=travels + 2 * (state if folds else kept * sums))
            each = each if folds or sums else Work(down=travels, host=travels * needs_norm)
            last = Work(host=writing + (0 if folds else 2 * state + kept))
        else:
            uses_device = True
            each = Work(up=state, down=state) if folds else Work(down=travels, host=(travels + 2 * kept) * sums)
            last = _orthogonalizing(stepper, member) + Work(down=2 * count, host=writing + 2 * count)
            last += Work() if folds else Work(up=state + kept, down=state)
            packing = Work(
                launches=_JOB_LAUNCHES + _CODEC_LAUNCHES.get(stepper.codec(member), 0) * len(device_pieces(count))
            )
            each, last = (each + packing, last) if folds else (each, last + packing)
        part, final = part + each, final + last
        if opening < engine.window:
            opening += travels * (weight is not ordered[0])
            first += last.host + each.host
    first = min(first, final.host)
    timing = FOLDED if folds else EXPOSED if stepper is None or uses_device else EARLY if early else LATE
    return UpdateCost(part, final, timing, first)


def _orthogonalizing(stepper: Stepper, member: Member) -> Work:
    count, rows, columns = member.matrices
    shape, thrifty = (rows, columns, member.group["ns_steps"]), stepper.codec(member) is not None
    flops, launches = newton_schulz.flops(*shape, thrifty=thrifty), newton_schulz.launches(*shape, thrifty=thrifty)
    return Work(count * flops, launches=launches)
