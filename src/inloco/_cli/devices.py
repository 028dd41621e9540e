"""`inloco devices`, and naming the device of another command."""

from inloco._base.target import current_target
from inloco._base.threads import thread_count
from inloco._cli.terminal import counted, print_table, printable
from inloco._devices.finding import device_named, list_devices
from inloco._tracing.options import OptionKeywords


def device_name(options: OptionKeywords) -> str:
    """In full, as "cuda:0" for "cuda"."""
    device = device_named(options["device"])
    return "cpu" if device is None else device.name


def spell_place(device: str, threads: int) -> str:
    return counted(threads, "thread") if device == "cpu" else device


def print_devices() -> None:
    listings = list_devices()
    processor = ["cpu", "-", f"{current_target().name}, {counted(thread_count(None), 'thread')}"]
    gpus = [
        [each.name, f"{each.memory / 2**30:.1f} GiB", each.description]
        for each in listings
        if each.memory is not None
    ]
    print_table(["device", "memory", "description"], [processor, *gpus], range(1, 2))
    if absent := [each for each in listings if each.memory is None]:
        print()
        for each in absent:
            print(printable(f"No {each.name} device: {each.description}"))
