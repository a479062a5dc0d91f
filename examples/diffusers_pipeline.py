"""Audit the edits of a diffusers inpainter: python -m examples.diffusers_pipeline MODEL PHOTO MASK PROMPT"""

import sys

import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

import cwtorch as cw


def audit_edits(pipe, auditor, photo, mask, **options):
    """Edit the white area of `mask`, and check that the rest of `photo` is kept. All are PIL images."""
    edits = pipe(image=photo, mask_image=mask, height=photo.height, width=photo.width, **options).images
    verdict = auditor(photo, edits, free=mask)  # one photograph and mask for all the edits
    for edit in edits:
        print(auditor.explain(photo, edit, free=mask).text)
    return verdict


def watch(pipe, auditor, photo, mask):
    """A hook that audits whatever the pipeline decodes from now on, on its own device."""

    def extract(args, kwargs, output):
        edits = output[0].float().clamp(-1, 1) / 2 + 0.5
        return {"source": pil_to_tensor(photo).to(edits.device).expand_as(edits), "edited": edits, "free": mask}

    return cw.training.attach(pipe.vae.decode, auditor, extract=extract)


if __name__ == "__main__":
    from diffusers import AutoPipelineForInpainting

    model, photo_file, mask_file, prompt = sys.argv[1:]
    pipe = AutoPipelineForInpainting.from_pretrained(model).to("cuda" if torch.cuda.is_available() else "cpu")
    photo, mask = (Image.open(file).convert("RGB").resize((512, 512)) for file in (photo_file, mask_file))
    audit_edits(pipe, cw.Auditor.preset("latent"), photo, mask, prompt=prompt, num_images_per_prompt=4)
