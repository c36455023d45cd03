"""The most floating-point operations a second that a GPU can do, for the logged `mfu`."""

import torch

# Dense TFLOP/s from the makers' data sheets, as (16 bits, TF32, fp32). A device is found by its whole name, since
# names contain each other ("A100" and "RTX A1000"), and a MIG slice's name begins with that of its card.
_A100 = (312.0, 156.0, 19.5)
_H100_SXM = (989.0, 494.5, 67.0)
_H100_NVL = (835.0, 417.5, 60.0)
_TERAFLOPS: dict[str, tuple[float, float | None, float | None]] = {
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H100 NVL": _H100_NVL,
    "NVIDIA H100 PCIe": (756.0, 378.0, 51.0),
    "NVIDIA H200": _H100_SXM,
    "NVIDIA H200 NVL": _H100_NVL,
    "NVIDIA B200": (2250.0, None, None),
    "NVIDIA L4": (121.0, 60.0, 30.3),
    "NVIDIA L40S": (362.0, 183.0, 91.6),
    "NVIDIA GeForce RTX 4090": (165.0, 82.6, 82.6),
    "AMD Instinct MI300X": (1307.0, None, None),
}


def peak_flops(device: torch.device, precision: str) -> float | None:
    """One device's peak FLOP/s at "bf16", "fp16", or "fp32" (also "no"). None for a device that is not known.

    In fp32 the figure is that of TF32 if matmuls may use it at the time of the call.
    """
    if device.type != "cuda":
        return None
    if precision in ("no", "fp32"):
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
    return peak_flops_by_name(torch.cuda.get_device_name(device), precision)


def peak_flops_by_name(name: str, precision: str) -> float | None:
    """The same for a device's whole name, at "bf16", "fp16", "tf32" or "fp32"."""
    half, tf32, fp32 = _TERAFLOPS.get(name, (None, None, None))
    teraflops = {"bf16": half, "fp16": half, "tf32": tf32, "fp32": fp32}.get(precision)
    return None if teraflops is None else teraflops * 1e12
