"""The TFLite models in MediaPipe's wheel, which is not installed, and of which no code runs."""

from pathlib import Path
from zipfile import ZipFile

from benchmarks.published.fetching import cached, download_wheel, verified

NAMES = (
    "face_detection_full_range_sparse",
    "face_detection_short_range",
    "face_landmark",
    "face_landmark_with_attention",
    "hand_landmark_full",
    "hand_landmark_lite",
    "hand_recrop",
    "iris_landmark",
    "palm_detection_full",
    "palm_detection_lite",
    "pose_detection",
    "pose_landmark_full",
    "selfie_segmentation",
    "selfie_segmentation_landscape",
)
_REQUIREMENT = "mediapipe==0.10.14"
# It has wheels for only some Pythons and platforms, so every machine takes this one.
_TAGS = ("--python-version=3.11", "--implementation=cp", "--abi=cp311", "--platform=manylinux2014_x86_64")
_DIGEST = "a807328339e7356fda0bb14df12fedbf"


def fetch(name: str) -> str:
    """The path of the model with one of the `NAMES`."""

    def download(folder: Path) -> bytes:
        return verified(download_wheel(_REQUIREMENT, folder, *_TAGS).read_bytes(), _DIGEST, _REQUIREMENT)

    def unpack(_: Path) -> bytes:
        with ZipFile(cached(f"{_DIGEST}-mediapipe.whl", download)) as archive:
            (member,) = (each for each in archive.namelist() if each.endswith(f"/{name}.tflite"))
            return archive.read(member)

    return cached(f"{_DIGEST}-{name}.tflite", unpack)
