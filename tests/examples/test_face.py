"""The example that finds a face with BlazeFace, which is downloaded on first use."""

import sys

import numpy as np
from PIL import Image

from examples import find_face
from tests.helpers.environment import needs_models

pytestmark = needs_models


def found_by_a_cascade(photo):
    """An independent detector: scikit-image's cascade of local binary patterns."""
    from skimage import data, feature

    cascade = feature.Cascade(data.lbp_frontal_face_cascade_filename())
    (face,) = cascade.detect_multi_scale(np.asarray(photo), 1.2, 1, (60, 60), (123, 123))
    return np.array([face["c"], face["r"], face["c"] + face["width"], face["r"] + face["height"]])


def test_it_draws_a_box_round_the_astronauts_face(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["find_face.py", "--output", str(tmp_path / "faces.png")])
    find_face.main()
    assert "1 found" in capsys.readouterr().out
    photo = find_face.read_photo(None)
    with Image.open(tmp_path / "faces.png") as drawn:
        rows, columns = np.nonzero((np.asarray(drawn) != np.asarray(photo)).any(-1))
    box = [columns.min(), rows.min(), columns.max(), rows.max()]
    np.testing.assert_allclose(box, found_by_a_cascade(photo), atol=20)


def test_one_binding_serves_photographs_of_any_shape():
    from skimage import data

    finder, photo = find_face.FaceFinder(find_face.fetch_model()), find_face.read_photo(None)
    twins = Image.new("RGB", (600, 300))
    for left in (0, 300):
        twins.paste(photo.crop((80, 0, 380, 300)), (left, 0))
    boxes = sorted(box.tolist() for box, _ in finder.find(twins))
    expected = [found_by_a_cascade(photo) + np.array([left - 80, 0] * 2) for left in (0, 300)]
    np.testing.assert_allclose(boxes, expected, atol=20)
    assert finder.find(Image.fromarray(data.rocket())) == []
