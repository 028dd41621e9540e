"""The constants that every library's spelling of the work shares."""

SCALE, BIAS, SLOPE, LOWEST, HIGHEST = 1.7, 0.3, 0.1, -0.25, 3.0
ALPHA, BETA = 0.8, 1.5

CHANNEL_MEANS = (123.675, 116.28, 103.53)
CHANNEL_SCALES = (1 / 58.395, 1 / 57.12, 1 / 57.375)
BORDER = 8
PADDING = ((0, 0), (BORDER, BORDER), (BORDER, BORDER))
SLICE = (slice(None), slice(None, None, 2), slice(1, None, 2))
