"""Lets jax-triton, which asks for Triton 3.7, run on the Triton 3.6 that PyTorch 2.11 brings."""


def adapt_old_triton() -> None:
    try:
        from triton.backends.nvidia import driver
    except ImportError:
        return
    if not hasattr(driver, "TMA_TF32"):
        driver.TMA_TF32 = 11
