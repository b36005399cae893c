"""Makes the chips of a collective wait for one another."""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from tessella.clock._times import Time, is_known, latest, with_maximum_body
from tessella.compiler._collectives import mute
from tessella.compiler._hlo import Operation

_PEERS = ("replica_groups", "source_target_pairs", "channel_handle", "use_global_device_ids")


def with_peers(time: Time, collective: Operation) -> Time:
    """The latest `time` among the chips that this one hears from. A known time is all chips'."""
    if is_known(time):
        return time
    attributes = {n: collective.attributes[n] for n in _PEERS if n in collective.attributes}
    if "source_target_pairs" in attributes:
        op = ir.Operation.create(collective.name, [time.type], [time], attributes)
    else:
        op = ir.Operation.create(
            hlo.AllReduceOp.OPERATION_NAME, [time.type], [time], attributes, regions=1
        )
        with_maximum_body(op)
    mute(op)
    return latest([time, op.results[0]])
