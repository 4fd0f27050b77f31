"""The three forms of expert exchange, and the flags that choose each."""

FLAGS = {
    "gathered": ("--moe-a2a-backend", "none"),
    "counted": ("--moe-a2a-backend", "deepep", "--deepep-mode", "normal"),
    # Steps with more tokens in a lane than it has slots for are counted.
    "device-initiated": ("--moe-a2a-backend", "deepep"),
}


def layout_flags(exchange: str, lanes: int, width: int = 1) -> list[object]:
    ranks = lanes * width
    return ["--tp", ranks, "--dp", lanes, "--enable-dp-attention", "--ep", ranks, *FLAGS[exchange]]


def exchange_in(log: str) -> str:
    """The form that a cell says it uses."""
    if "exchange is device-initiated, through" in log and "after all" not in log:
        return "device-initiated"
    return "counted" if "sets by counted all-to-all" in log else "gathered"
