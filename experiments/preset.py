"""Calibrate `Auditor.preset("latent")` and store its numbers in the package: python -m experiments.preset"""

import json
from pathlib import Path

import torch
from torch import Tensor

import cwtorch as cw
from cwtorch.audit import presets
from experiments import editor_cases as cases


def calibrated(source: Tensor, decoded: Tensor) -> cw.Auditor:
    """Each photograph is one unit of two pairs: its round trip as it is, and with drift."""
    batches = (
        {"source": source[rows], "coherent": coherent[rows], "unit": rows}
        for coherent in (decoded, cases.drifted(decoded, seed=0))
        for rows in torch.arange(len(source)).split(16)
    )
    return cw.Auditor(**presets.latent_design()).calibrate(batches, coverage=presets.LATENT_COVERAGE)


def main() -> None:
    source, decoded = cases.photographs()
    auditor = calibrated(source, decoded)
    statement = (
        f"Calibrated at coverage {presets.LATENT_COVERAGE} on {len(source)} photographs of "
        f"{source.shape[2]}×{source.shape[3]} pixels through Stable Diffusion's autoencoder ({cases.AUTOENCODER}), "
        "with and without a slight drift. The guarantee is for such images; for others, calibrate on your own."
    )
    latent = {"loss": auditor.loss.state()[0], "threshold": auditor.threshold, "calibrated_on": statement}
    text = json.dumps({"latent": latent}, indent=1, ensure_ascii=False) + "\n"
    Path(presets.__file__).with_name(presets.FILE).write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
