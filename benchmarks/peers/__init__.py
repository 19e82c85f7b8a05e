"""AutoGen's JupyterCodeExecutor and ipybox, beside stock Jupyter and kernelexec. It redraws the docs' chart."""

from benchmarks import sessions
from benchmarks.engines import BASELINE
from benchmarks.hosts import DEFAULT, ROOT, STOCK, Contender
from benchmarks.peers import faults, picture
from benchmarks.peers.environments import python_with
from benchmarks.report import machine, print_table

AUTOGEN = "0.7.5"
IPYBOX = "0.9.2"
PICTURE = ROOT / "docs" / "performance.png"


def main() -> None:
    contenders = {
        BASELINE: STOCK,
        "AutoGen": Contender(
            "benchmarks.peer_engines:autogen", python_with(f"autogen-ext[jupyter-executor]=={AUTOGEN}")
        ),
        "ipybox": Contender("benchmarks.peer_engines:ipybox", python_with(f"ipybox=={IPYBOX}", "mcp<2")),
        "default": DEFAULT,
    }
    measured = sessions.compare(sessions.CONTENDERS | contenders)
    sessions.report(measured)
    columns = {name: {measure: measured[name][measure] for measure in measured["ipybox"]} for name in contenders}
    print_table("Peers", columns)
    observations = faults.observe(contenders)
    faults.report(observations)
    picture.draw(columns, observations, f"{machine()}. autogen-ext {AUTOGEN}, ipybox {IPYBOX}.").savefig(PICTURE)
    print(f"\nDrew {PICTURE.relative_to(ROOT)}.")
