"""The order of a packed run: which blocks are open at each position, and which of their rows is served.

Rows are packed a *block* at a time: consecutive windows with about four million tokens. The documents of a whole split
would take minutes to pack, so the blocks of a group of shards are shuffled and divided into *block groups* of up to 32.
Rows are shuffled within one block group at a time. Its blocks come from all over the group of shards.

    blocks          0  1  2  3  4  5  6  7  8
    block groups    5 0 3 | 7 2 4 | 1 6 8          with groups of three

Nothing here reads a file, and all of it is a released format (docs/format.md).
"""

from sharder.reading.permutation import permute
from sharder.units import divide_up

BLOCKS_PER_GROUP = 32
_BLOCK_TOKENS = 1 << 22  # in smaller ones, fewer rows can be filled to the brim
_FEWEST_BLOCK_ROWS = 256  # each block's end cuts one document
_MOST_BLOCK_ROWS = 16_384


def block_group_at(turn: int, windows: range, seq_len: int, key: str | None) -> tuple[int, range, tuple[range, ...]]:
    """Return the block group that serves this turn of the windows: its number, its turns and its blocks.

    Turns count from 0. A block's rows have the numbers of its windows. With no key, the blocks come in order.
    """
    block_rows = min(max(_BLOCK_TOKENS // seq_len, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    num_blocks = max(1, len(windows) // block_rows)
    num_groups = divide_up(num_blocks, BLOCKS_PER_GROUP)
    place = min(turn // block_rows, num_blocks - 1)
    group = ((place + 1) * num_groups - 1) // num_blocks
    places = range(group * num_blocks // num_groups, (group + 1) * num_blocks // num_groups)

    # The last block also has the windows that fill no further one. It stays last, so that the others are alike.
    last = num_blocks - 1
    movable = range(places.start, min(places.stop, last))
    numbers = movable if key is None else permute(movable, last, f"{key} blocks").tolist()
    blocks = [windows[number * block_rows : (number + 1) * block_rows] for number in numbers]
    if last in places:
        blocks.append(windows[last * block_rows :])
    first_turn = places.start * block_rows
    return group, range(first_turn, first_turn + sum(map(len, blocks))), tuple(blocks)
