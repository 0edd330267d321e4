"""The rows of a norm's coefficients, fp32 [6, C]. The norm's output is (x - MEAN) SCALE + BIAS."""

MEAN, SCALE, BIAS, INVERSE_STD, INVERSE_COUNT, UNBIASED_VARIANCE = range(6)
