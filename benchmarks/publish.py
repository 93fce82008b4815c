"""Put the figures that `suite.py` measured into the manual: the table in docs/benchmarks.md, and the README's chart.

python benchmarks/publish.py
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS, PAGE, CHART = ROOT / "benchmarks/results.json", ROOT / "docs/benchmarks.md", ROOT / "docs/images/speed.svg"
COLUMNS = ["Work", "Peer", "Seconds, ours / peer", "Speed-up", "Over single rows", "GB, ours / peer", "Agreement"]


@dataclass(frozen=True)
class Result:
    """One kind of work, done by us and by the `peer`. `single_rows_seconds` is the peer's time without padding."""

    name: str
    peer: str
    seconds: float
    peer_seconds: float
    single_rows_seconds: float | None
    gigabytes: float
    peer_gigabytes: float
    agrees: bool
    agreement: str

    @property
    def speed_up(self) -> float:
        """Over the peer on the same batches."""
        return self.peer_seconds / self.seconds

    @property
    def single_rows_speed_up(self) -> float | None:
        """Over the peer when it takes one row at a time."""
        return self.single_rows_seconds and self.single_rows_seconds / self.seconds


def read_results() -> tuple[str, list[Result]]:
    """The device, and what was measured on it."""
    saved = json.loads(RESULTS.read_text())
    return saved["device"], [Result(**each) for each in saved["results"]]


def table(results: list[Result]) -> str:
    """As Markdown, with a warning in each row whose sides gave different results."""
    rows = [COLUMNS, ["---"] * 2 + ["---:"] * 4 + ["---"]]
    for each in results:
        seconds = f"{each.seconds:.1f} / {each.peer_seconds:.1f}"
        ratios = [f"{ratio:.1f}x" if ratio else "" for ratio in (each.speed_up, each.single_rows_speed_up)]
        gigabytes = f"{each.gigabytes:.1f} / {each.peer_gigabytes:.1f}"
        agreement = each.agreement if each.agrees else f"**differs:** {each.agreement}"
        rows.append([each.name, each.peer, seconds, *ratios, gigabytes, agreement])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw_chart(device: str, results: list[Result], path: Path) -> None:
    """A bar for each row whose sides agree, with a mark for the speed-up over the peer on single rows."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = sorted((each for each in results if each.agrees), key=lambda each: each.speed_up)
    names = [f"{each.name} vs {each.peer}" for each in results]
    marks = [each.single_rows_speed_up or float("nan") for each in results]
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure = Figure(figsize=(7.6, 3.2), layout="constrained")
        axes = figure.subplots()
        axes.barh(names, [each.speed_up for each in results], color="#5b9bd5", label="Same batches")
        axes.plot(marks, names, "D", color="#1f2328", markersize=4, label="If the peer takes one row at a time")
        for row, each in enumerate(results):
            end = max(each.speed_up, each.single_rows_speed_up or 0)
            axes.annotate(f"{each.speed_up:.1f}x", (end, row), (6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
        axes.set_title(f"Speed-up for the same work, on {device}", loc="left", fontweight="bold")
        axes.margins(x=0.08, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False, reverse=True)
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    """The page's first table is the one to replace."""
    device, results = read_results()
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table(results), PAGE.read_text("utf-8"), count=1), "utf-8")
    draw_chart(device, results, CHART)


if __name__ == "__main__":
    main()
