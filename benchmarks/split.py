"""Compares the longest shard of `stoker split` with the lower bound, and with dealing the items out in turn.

Usage: benchmarks/split.py TIMES.json, where the file is a JSON object from item to seconds.
"""

import json
import subprocess
import sys
from pathlib import Path


def shard(file: str, index: int, total: int, items: list[str]) -> list[str]:
    command = [sys.executable, "-m", "stoker", "split", f"--index={index}", f"--total={total}", f"--times={file}"]
    return subprocess.run([*command, *items], capture_output=True, text=True, check=True).stdout.splitlines()


def main(file: str) -> None:
    times = json.loads(Path(file).read_text())
    items = sorted(times)
    print(f"{len(items)} items. The longest shard, as a multiple of the lower bound:")
    for total in (2, 4, 8, 16):
        lower_bound = max(sum(times.values()) / total, *times.values())
        balanced = [shard(file, index, total, items) for index in range(total)]
        assert sorted(item for part in balanced for item in part) == items
        in_turn = [items[index::total] for index in range(total)]
        ours, theirs = (max(sum(map(times.get, part)) for part in parts) / lower_bound for parts in (balanced, in_turn))
        print(f"{total:3} shards: stoker split {ours:.4f}, in turn {theirs:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
