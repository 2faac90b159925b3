"""Values by channel in shared memory, in an order that lets a thread read four of its own at once.

In an accumulator a thread holds two neighbouring channels of every eight. A table's row holds 64 channels,
and in each 16 of them it puts a thread's two pairs side by side.
"""

from trimul.kernels.hopper.arithmetic import mma_layout
from trimul.kernels.hopper.gluon import Smem, gl, gluon
from trimul.kernels.hopper.memory import gather_table, table_slots

FOUR_AT_ONCE = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[1], [2], [16], [32]],
        lane_bases=[[4], [8], [0], [0], [0]],
        warp_bases=[[0], [0]],
        block_bases=[],
        shape=[64],
    )
)


@gluon.jit
def request_channels(source: gl.tensor, BLOCKS: gl.constexpr) -> Smem:
    """Start copying BLOCKS times 64 float32 values, with cp.async."""
    slot = table_slots(64)
    thread = slot // 4 % 4
    pair = slot // 2 % 2
    source += slot // 16 * 16 + pair * 8 + thread * 2 + slot % 2
    return gather_table(source, BLOCKS)


@gluon.jit
def read_channels(table: Smem, block: gl.tensor) -> gl.tensor:
    """As [1, 64 channels], for one warpgroup."""
    slots = table.index(block).load(FOUR_AT_ONCE).reshape([4, 4, 2, 2])  # [sixteen, thread, pair, channel]
    channels = slots.permute((0, 2, 1, 3)).reshape([64])
    return gl.convert_layout(channels, gl.SliceLayout(0, mma_layout(64)), True)[None, :]
