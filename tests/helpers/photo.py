"""A small image of random pixels."""

import numpy as np
from PIL import Image

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
PHOTO = Image.fromarray(PIXELS)
