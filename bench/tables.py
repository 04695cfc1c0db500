"""Markdown tables from stored records. A race is a declared row with its record."""

DISPATCH_TARGET = 1.15


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows))


def duration(seconds):
    if seconds is None:
        return ""
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{scale * seconds:.3g} {unit}"


def times(ratio):
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def has_real_peer(record):
    return not record["peer"].startswith("our ")


def is_loss(record):
    return has_real_peer(record) and round(record["speed-up"], 2) < 1


def _verdict(record):
    return times(record["speed-up"]) + " (loss)" * is_loss(record) + " (busy machine)" * ("busy" in record)


def _floor(row, record):
    return "" if row.floor is None else f"{row.floor:g}×" + " **missed**" * (round(record["speed-up"], 2) < row.floor)


def in_brief(subject, races):
    rows = [(row.name, duration(record["seconds"]["ours"]), record["peer"], _verdict(record)) for row, record in races]
    return table((subject, "time", "fastest peer", "speed-up"), rows)


def in_full(races):
    has_limits = any("limit" in record["seconds"] for _, record in races)

    def cells(row, record):
        ours, theirs, limit = (duration(record["seconds"].get(side)) for side in ("ours", record["peer"], "limit"))
        return row.name, ours, record["peer"], theirs, *[limit] * has_limits, _verdict(record), _floor(row, record)

    header = ("case", "ours", "fastest peer", "its time", *["limit"] * has_limits, "speed-up", "floor")
    notes = "\n".join(f"- {record['note']}" for _, record in races if "note" in record)
    return f"{table(header, [cells(*race) for race in races])}\n\n{notes}".strip()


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


def dispatcher(records):
    def cells(name, cases, misses, median, worst):
        return name, cases, f"{1 - misses / cases:.1%}", median, worst

    rows = [
        cells(
            op,
            each["cases"],
            len(each["misses"]),
            times(each["median"]),
            f"{times(each['worst'])} ({each['worst case']})",
        )
        for op, each in records.items()
    ]
    cases, misses = (
        sum(each["cases"] for each in records.values()),
        sum(len(each["misses"]) for each in records.values()),
    )
    rows.append(cells("**all**", cases, misses, "", times(max(each["worst"] for each in records.values()))))
    return table(("op", "cases", f"within {DISPATCH_TARGET}×", "median", "worst"), rows)


def first_calls(records):
    def target(cold, most):
        return "" if most is None else duration(most) + " **missed**" * (cold > most)

    rows = [
        (name, duration(each["cold"]), target(each["cold"], each["target"]), duration(each["cached"]))
        for name, each in records.items()
    ]
    return table(("a new process", "cold", "target", "from the cache"), rows)


def scaling(records):
    return table(("stored entries", "time"), [(name, duration(each["seconds"])) for name, each in records.items()])
