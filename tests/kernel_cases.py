"""Inputs for the kernels. Run as a program, it compiles each kernel for an A100 and an H100, and prints the sizes."""

import json

import torch


def _random(generator, dtype, device, *shape, scale=1.0):
    return (scale * torch.randn(shape, generator=generator)).to(device, dtype)


def dlgm_inputs(rows, width, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    shapes = (3, rows, width), (rows, width), (3, width, 2 * width), (3, width)
    scales = 1, 1, (2 * width) ** -0.5, 0.2
    return [_random(generator, dtype, device, *shape, scale=s) for shape, s in zip(shapes, scales, strict=True)]


def lcpm_inputs(rows, width, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, width), (width, width), (width,), (width,), (width,), (width, width), (width,)
    scales = 1, width**-0.5, 0.2, 1, 0.2, width**-0.5, 0.2
    return [_random(generator, dtype, device, *shape, scale=s) for shape, s in zip(shapes, scales, strict=True)]


def launches(dtype, width):
    from capkit_kernels.dlgm.kernel import plan_dlgm
    from capkit_kernels.lcpm.kernel import plan_lcpm

    for rows in (5, 1280):
        yield plan_dlgm(*dlgm_inputs(rows, width, dtype), torch.empty(rows, width), 2)
        yield plan_lcpm(*lcpm_inputs(rows, width, dtype), out=torch.empty(rows, width, dtype=dtype))


if __name__ == "__main__":
    for dtype, width in ((torch.float16, 512), (torch.bfloat16, 256), (torch.float32, 512)):
        for launch in launches(dtype, width):
            for capability in (80, 90):
                compiled = launch.compile(capability)
                facts = {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}
                print(json.dumps({"name": compiled.name, "half": dtype.itemsize == 2, "sm": capability} | facts))
