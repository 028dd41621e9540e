"""What a seeded random node must draw."""

import numpy as np


def sequence(count, size=64):
    """The uniform draws of seed 7, from SplitMix64 on Python's integers."""

    def split_mix(state, number):
        bits = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    keys = [split_mix(int(np.float64(7).view(np.uint64)), number) for number in range(count)]
    return np.float32([[(split_mix(key, at) >> 40) / 2**24 for at in range(size)] for key in keys])
