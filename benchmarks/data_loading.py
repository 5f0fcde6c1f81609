"""Time and peak memory of reading DAPO as the hub serves it, with every row repeated 100 times.

python benchmarks/data_loading.py dapo-math-17k.parquet
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parquet", help="the file whose rows are repeated")
    parser.add_argument("--repeats", type=int, default=100)
    args = parser.parse_args()

    table = pq.read_table(args.parquet)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "repeated.parquet"
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(args.repeats):
                writer.write_table(table)
        command = [sys.executable, "-m", "flowbal", "data", str(path), "--json"]
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{len(table) * args.repeats:,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s "
            f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), peak memory {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
