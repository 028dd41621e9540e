"""Finds the faces in a photograph with MediaPipe's BlazeFace, and draws a box round each.

    pip install scikit-image
    python examples/find_face.py [PHOTO] [--output faces.png]

The default photograph, which scikit-image ships, is NASA's of the astronaut Eileen Collins; it is in the
public domain. The model (Apache 2.0) is fetched on first use. It is made for faces within two metres.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import inloco as il

SIDE = 128
# The cells along a side of each grid that the model looks at, and the anchors in each cell.
GRIDS = ((16, 2), (8, 6))
LEAST_SCORE = 0.5
# Boxes that share more of their union than this show one face.
MOST_OVERLAP = 0.3


def anchor_centres() -> np.ndarray:
    """(x, y) in the pixels of the model's input."""
    centres = []
    for cells, anchors in GRIDS:
        steps = (np.arange(cells) + 0.5) * SIDE / cells
        centres.append(np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2).repeat(anchors, 0))
    return np.concatenate(centres)


def merged(boxes: np.ndarray, scores: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """The boxes that overlap the best one are averaged by score, and so on with the rest."""
    faces = []
    while len(scores):
        best = scores.argmax()
        sides = np.minimum(boxes[:, 2:], boxes[best, 2:]) - np.maximum(boxes[:, :2], boxes[best, :2])
        shared, areas = sides.clip(0).prod(1), (boxes[:, 2:] - boxes[:, :2]).prod(1)
        same = shared > MOST_OVERLAP * (areas + areas[best] - shared)
        same[best] = True
        faces.append((np.average(boxes[same], 0, scores[same]), float(scores[best])))
        boxes, scores = boxes[~same], scores[~same]
    return faces


class FaceFinder:
    """Binds its buffers once; each photograph is then loaded into them and dispatched."""

    def __init__(self, path: str) -> None:
        model = il.load(path)
        self.input, self.offsets, self.logits = (
            il.TensorBuffer.create_fixed_size(each.shape, each.dtype)
            for each in (model.inputs["input"], model.outputs["regressors"], model.outputs["classificators"])
        )
        self.binding = model.bind(
            {"input": self.input}, out={"regressors": self.offsets, "classificators": self.logits}
        )
        self.centres = anchor_centres()

    def find(self, photo: Image.Image) -> list[tuple[np.ndarray, float]]:
        """(left, top, right, bottom) in the photograph's pixels, and the score, of each face; best first."""
        # Black bars at the right or the bottom make it square, so that faces keep their shape.
        square = ImageOps.pad(photo, (SIDE, SIDE), Image.Resampling.BILINEAR, centering=(0, 0))
        self.input.load_array(np.asarray(square, np.float32)[None] / 127.5 - 1)
        self.binding.dispatch()
        scores = il.sigmoid(self.logits.get_float_array())
        # Each anchor has the offset of a box's centre, the box's size, and then six key points.
        offsets = self.offsets.get_float_array().reshape(len(scores), -1)
        centres, sizes = self.centres + offsets[:, :2], offsets[:, 2:4]
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * max(photo.size) / SIDE
        return merged(boxes[scores >= LEAST_SCORE], scores[scores >= LEAST_SCORE])


def read_photo(path: Path | None) -> Image.Image:
    if path is None:
        from skimage import data

        return Image.fromarray(data.astronaut())
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def fetch_model() -> str:
    checkout = Path(__file__).resolve().parents[1]
    if not (checkout / "benchmarks").is_dir():
        sys.exit(
            "Outside inloco's repository, give MediaPipe's face_detection_short_range.tflite as --model."
        )
    sys.path.insert(0, str(checkout))
    from benchmarks.published import mediapipe

    return mediapipe.fetch("face_detection_short_range")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default=Path("faces.png"), help="by default, faces.png")
    parser.add_argument("--model", help="the path of face_detection_short_range.tflite, if you have it")
    arguments = parser.parse_args()
    try:
        photo = read_photo(arguments.photo)
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the photograph: {error}")
    if arguments.photo and arguments.output.exists() and arguments.output.samefile(arguments.photo):
        parser.error("--output would overwrite the photograph")
    faces = FaceFinder(arguments.model or fetch_model()).find(photo)
    for box, score in faces:
        left, top, right, bottom = map(round, box)
        print(f"face from ({left}, {top}) to ({right}, {bottom}), score {score:.2f}")
        ImageDraw.Draw(photo).rectangle(
            (left, top, right, bottom), outline="lime", width=1 + max(photo.size) // 200
        )
    photo.save(arguments.output)
    print(f"{len(faces)} found; saved {arguments.output}")


if __name__ == "__main__":
    main()
