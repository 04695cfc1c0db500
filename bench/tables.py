"""Markdown tables from stored records. A race is a declared row with its record."""

import re

from engines import ENGINES

DISPATCH_TARGET = 1.15
_MEMORY_NOTE = re.compile(r"grows the process by (\d+ MiB).*, and by (\d+ MiB)")


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows))


def duration(seconds):
    if seconds is None:
        return ""
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{scale * seconds:.3g} {unit}"


def times(ratio):
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def fastest_peer(record):
    peers = {side: seconds for side, seconds in record["seconds"].items() if side not in ("ours", "limit")}
    return min(peers, key=peers.get)


def speed_up(record):
    """The fastest peer's time over ours, each rounded as it is shown, so that a reader's division agrees."""
    theirs, ours = (float(f"{record['seconds'][side]:.3g}") for side in (fastest_peer(record), "ours"))
    return theirs / ours


def has_real_peer(record):
    return not fastest_peer(record).startswith("our ")


def is_loss(record):
    return has_real_peer(record) and round(speed_up(record), 2) < 1


def _verdict(record):
    remarks = {" (loss)": is_loss(record), " (busy machine)": "busy" in record}
    return times(speed_up(record)) + "".join(remark for remark, applies in remarks.items() if applies)


def _beside_target(target, is_missed):
    return f"{target} **missed**" if is_missed else target


def _floor(row, record):
    return "" if row.floor is None else _beside_target(f"{row.floor:g}×", round(speed_up(record), 2) < row.floor)


def _peer_name(record):
    name = fastest_peer(record)
    return name.replace("PyTorch", "eager PyTorch") if has_real_peer(record) else name


def in_brief(races):
    """Our time, the fastest peer's, and their ratio."""

    def cells(row, record):
        ours = duration(record["seconds"]["ours"])
        theirs = duration(record["seconds"][fastest_peer(record)])
        return row.name, ours, theirs, _peer_name(record), _verdict(record)

    return table(("case", "sparsenn", "fastest peer", "which is", "speed-up"), [cells(*race) for race in races])


def inference(races):
    """Each peer's time. The races' records must name their `cpu`."""

    def cells(row, record):
        seconds = [duration(record["seconds"].get(side)) or "not raced" for side in ("ours", "PyTorch", *ENGINES)]
        return row.name, *seconds, f"{_verdict(record)} over {fastest_peer(record)}", record["cpu"]

    header = ("inference", "sparsenn", "eager PyTorch", *ENGINES, "speed-up", "CPU")
    return table(header, [cells(*race) for race in races])


def by_cpu(subject, cpus, records_by_row):
    """A column for each CPU. A row's records are by the CPU's name."""

    def cell(record):
        return f"{_verdict(record)} over {fastest_peer(record)}" if record else ""

    rows = [(name, *[cell(records.get(cpu)) for cpu in cpus]) for name, records in records_by_row.items()]
    return table((subject, *cpus), rows)


def is_memory_note(record):
    return bool(_MEMORY_NOTE.search(record.get("note", "")))


def notes(races):
    return "\n".join(f"- {record['note']}" for _, record in races if "note" in record)


def memory(races):
    """The figures in the races' notes on memory. The records must name their `cpu`."""
    rows = [(row.name, *_MEMORY_NOTE.search(record["note"]).groups(), record["cpu"]) for row, record in races]
    return table(("case", "sparsenn", "eager PyTorch", "CPU"), rows)


def in_full(races):
    def cells(row, record):
        seconds = record["seconds"]
        others = ", ".join(f"{side} {duration(each)}" for side, each in seconds.items() if side != "ours")
        ours = duration(seconds["ours"])
        return row.name, ours, others, fastest_peer(record), _verdict(record), _floor(row, record)

    header = ("case", "ours", "the others", "against", "speed-up", "floor")
    return f"{table(header, [cells(*race) for race in races])}\n\n{notes(races)}".strip()


def curves_of(records):
    """A sweep's records by op, storage and density."""
    curves = {}
    for record in sorted(records.values(), key=lambda record: (record["op"], record["storage"], record["density"])):
        curves.setdefault(record["op"], {}).setdefault(record["storage"], {})[record["density"]] = record
    return curves


def density(records):
    densities = sorted({record["density"] for record in records.values()})
    rows = [
        (op, storage, *[_verdict(curve[each]) if each in curve else "" for each in densities])
        for op, curves in curves_of(records).items()
        for storage, curve in curves.items()
    ]
    return table(("op", "`x` is held as", *[f"{each:.0%}" for each in densities]), rows)


def _regret(name, records):
    """One row for all these ops' records."""
    cases = sum(each["cases"] for each in records.values())
    misses = sum(len(each["misses"]) for each in records.values())
    op, worst = max(records.items(), key=lambda item: item[1]["worst"])
    return name, cases, f"{1 - misses / cases:.1%}", f"{times(worst['worst'])} ({op}, {worst['worst case']})"


_REGRET_COLUMNS = ("cases", f"within {DISPATCH_TARGET}×", "worst")


def dispatcher(records):
    rows = [(*_regret(op, {op: each}), times(each["median"])) for op, each in records.items()]
    return table(("op", *_REGRET_COLUMNS, "median"), [*rows, (*_regret("**all**", records), "")])


def dispatcher_by_cpu(records_by_cpu):
    return table(("CPU", *_REGRET_COLUMNS), [_regret(cpu, records) for cpu, records in records_by_cpu.items()])


def first_calls(records):
    def target(cold, most):
        return "" if most is None else _beside_target(duration(most), cold > most)

    rows = [
        (name, duration(each["cold"]), target(each["cold"], each["target"]), duration(each["cached"]))
        for name, each in records.items()
    ]
    return table(("a new process", "cold", "target", "from the cache"), rows)


def scaling(records):
    return table(("stored entries", "time"), [(name, duration(each["seconds"])) for name, each in records.items()])


def growth(records, unit="sites"):
    rows = [(name, duration(each["seconds"]), f"{each['bytes'] / 2**20:.1f} MiB") for name, each in records.items()]
    return table((unit, "time", "peak memory"), rows)
