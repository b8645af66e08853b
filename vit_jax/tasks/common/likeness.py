"""PSNR and SSIM of uint8 [H, W, C], as the papers on restoration compute them."""

import numpy as np

_LUMA = np.array([65.738, 129.057, 25.064]) / 256
_BLACK, _SIGMA, _REACH = 16, 1.5, 5
_BEST_PSNR = 100.0  # Of equal images, in the place of infinity.


def compare(
    first: np.ndarray, second: np.ndarray, *, luma: bool, border: int = 0
) -> dict[str, float]:
    """`psnr` and `ssim`, without `border` pixels on each side."""
    border = min(border, (min(first.shape[:2]) - 1) // 2)
    x, y = (
        np.float64(z[border : len(z) - border, border : z.shape[1] - border])
        for z in (first, second)
    )
    if luma and first.shape[-1] == 3:
        x, y = ((z @ _LUMA + _BLACK)[..., None] for z in (x, y))
    return {"psnr": float(psnr(np.square(x - y).mean())), "ssim": _ssim(x, y)}


def psnr(squared_error: np.ndarray) -> np.ndarray:
    return 10 * np.log10(255**2 / np.maximum(squared_error, 255**2 / 10 ** (_BEST_PSNR / 10)))


def _ssim(x: np.ndarray, y: np.ndarray) -> float:
    """Wang et al. (2004), in the Gaussian windows that lie within the image."""
    from scipy.ndimage import gaussian_filter

    reach = min(_REACH, (min(x.shape[:2]) - 1) // 2)

    def mean(z: np.ndarray) -> np.ndarray:
        return gaussian_filter(z, _SIGMA, radius=reach, axes=(0, 1))[
            reach : len(z) - reach, reach : z.shape[1] - reach
        ]

    low, high, mean_x, mean_y = (0.01 * 255) ** 2, (0.03 * 255) ** 2, mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    above = (2 * product + low) * (2 * (mean(x * y) - product) + high)
    return float((above / ((squares + low) * (mean(x * x + y * y) - squares + high))).mean())
