"""The linker, and the mapping of images into executable memory."""

import ctypes
import errno
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from inloco import DeviceError
from inloco._artifact.image import Image
from inloco._base import executable_memory
from inloco._base.target import TARGETS, current_target
from inloco._llvm import codegen
from inloco._llvm.linker import LinkError, link
from inloco._runtime.code import Code

WIDTHS = (8, 16, 32, 64, 128)


def linked(text, target, exports=("kernel",)):
    return link(codegen.object_code(text, target), exports)


def reader(seed):
    """A module whose function sums constants of every width, spread over pages; and that sum."""
    generator = np.random.default_rng(seed)
    tables, lines, total = [], ["%sum0 = call i64 @first(i64 1)"], 200
    for number, width in enumerate(generator.choice(WIDTHS, 20).tolist()):
        value, rest = int(generator.integers(100)), f"[{generator.integers(3000)} x i8]"
        tables.append(
            f"@t{number} = private constant {{i{width}, {rest}}} {{i{width} {value}, {rest} zeroinitializer}}"
        )
        lines += [
            f"%v{number} = load volatile {'<2 x i64>' if width == 128 else f'i{width}'}, ptr @t{number}",
            {128: f"%w{number} = extractelement <2 x i64> %v{number}, i64 0"}.get(width)
            or f"%w{number} = {'bitcast' if width == 64 else 'zext'} i{width} %v{number} to i64",
            f"%sum{number + 1} = add i64 %sum{number}, %w{number}",
        ]
        total += value
    text = [
        *tables,
        '@pair = private constant [2 x i8] c"\\01\\C8"',
        'define i64 @first(i64 %at) noinline nounwind section ".text.other" {',
        "%place = getelementptr i8, ptr @pair, i64 %at\n%byte = load i8, ptr %place",
        "%word = zext i8 %byte to i64\nret i64 %word\n}",
        "define i64 @kernel() nounwind {",
        *lines,
        "ret i64 %sum20\n}",
    ]
    return "\n".join(text), total


def test_images_run_wherever_they_lie_in_one_mapping():
    texts, totals = zip(*map(reader, range(4)), strict=True)
    images = [linked(text, current_target()) for text in (*texts, texts[0])]
    for order in (images, images[::-1]):
        code = Code(order)
        results = [ctypes.CFUNCTYPE(ctypes.c_int64)(code.address(image))() for image in images]
        assert results == [*totals, totals[0]]
        assert code.address(images[0]) == code.address(images[-1])


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs an emulator")
@pytest.mark.parametrize("seed", range(3))
def test_an_image_for_arm_runs_in_an_emulator(tmp_path, seed):
    text, total = reader(seed)
    image = linked(text, TARGETS["neon"])
    # The headers take 120 bytes. The program calls the image, and exits with its result.
    start, base = image.alignment * (1 + seed), 0x400000
    call = 0x9400_0000 | (start + image.entries["kernel"] - 120) >> 2
    size = start + len(image.code)
    headers = struct.pack(
        "<16sHHIQQQI6H2I6Q",
        *(b"\x7fELF\2\1\1", 2, 183, 1, base + 120, 64, 0, 0, 64, 56, 1, 0, 0, 0),
        *(1, 5, 0, base, base, size, size, 4096),
    )
    program = tmp_path / "program"
    program.write_bytes(
        (headers + struct.pack("<3I", call, 0xD280_0BA8, 0xD400_0001)).ljust(start) + image.code
    )
    program.chmod(0o755)
    assert subprocess.run(["qemu-aarch64", program], timeout=20).returncode == total % 256


@pytest.mark.parametrize("name", ["baseline", "neon"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("declare void @puts()\ndefine void @kernel() {\ncall void @puts()\nret void\n}", "refers to puts"),
        ("@a = constant i8 1\ndefine ptr @kernel() {\nret ptr @a\n}", "a by unknown relocation"),
        ("@a = internal global i8 1\ndefine ptr @kernel() {\nret ptr @a\n}", "writable data"),
        ("define void @other() {\nret void\n}", "does not define kernel"),
        ("define void @kernel() align 8192 {\nret void\n}", "alignment of 8192"),
    ],
)
def test_code_that_is_not_self_contained_is_refused(name, text, message):
    with pytest.raises(LinkError, match=message):
        linked(text, TARGETS[name])


def test_malformed_text_is_an_exception():
    for text in ("define", "define i64 @kernel() {\nret i64 %a\nlater:\n%a = add i64 1, 1\nret i64 0\n}"):
        with pytest.raises(RuntimeError, match="LLVM refuses"):
            codegen.object_code(text, current_target())


def permissions_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[1]
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_not_writable_and_goes_with_its_owner():
    images = [Image(bytes([number]) * 1000, {"kernel": 0}, 64) for number in range(50)]
    mappings = Path("/proc/self/maps").read_text().count("r-xp")
    for _ in range(3000):
        code = Code(images)
    address = code.address(images[-1])
    assert permissions_at(address) == "r-xp"
    del code
    assert permissions_at(address) != "r-xp"
    assert Path("/proc/self/maps").read_text().count("r-xp") <= mappings


@pytest.mark.skipif(sys.platform == "win32", reason="has other calls")
@pytest.mark.parametrize(
    ("number", "message"), [(errno.EACCES, "forbids executable memory"), (errno.ENOMEM, "no memory left")]
)
def test_a_refusal_of_executable_memory_is_explained(monkeypatch, number, message):
    def mprotect(*_):
        ctypes.set_errno(number)
        return -1

    monkeypatch.setattr(executable_memory, "_system", lambda: SimpleNamespace(mprotect=mprotect))
    with pytest.raises(DeviceError, match=message):
        Code([Image(b"\0", {}, 1)])
