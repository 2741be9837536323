"""Decoded frames to a vision tower's input in one pass: colour, resize, rotation, scale and layout.

A resize is linear and separable, so any chain of resizes is `vertical @ image @ horizontal.T`. Both
matrices are banded. One program makes one tile of the output: it converts only the source pixels in
its band to RGB, and multiplies them by both matrices on the tensor cores. Rotation and the patch
layout change only where a value is stored, so they are two tables of output offsets.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

GPU_TILE = {"OUT": 64, "SOURCE": 32}  # A larger SOURCE runs out of registers on sm_86.
# The interpreter's time goes by operations, not their size, so it gets larger tiles.
TILE = {"OUT": 256, "SOURCE": 256} if triton.knobs.runtime.interpret else GPU_TILE
NUM_WARPS = 8

# The red and blue weights of luma, by matrix number (ITU-T H.273). The rest are read as BT.601.
_BT601 = (0.299, 0.114)
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


@dataclass(frozen=True)
class Colour:
    """The coefficients that convert YUV to RGB.

    With 128 taken from u and v: R = y + rv * v, G = y + gu * u + gv * v, and B = y + bu * u.
    """

    black: float
    gain: float  # y is (luma - black) * gain.
    rv: float
    gu: float
    gv: float
    bu: float

    @classmethod
    def of(cls, matrix: int, full_range: bool) -> "Colour":
        red, blue = _LUMA_WEIGHTS.get(matrix, _BT601)
        black, gain, chroma = (0.0, 1.0, 1.0) if full_range else (16.0, 255 / 219, 255 / 224)
        rv = 2 * (1 - red) * chroma
        bu = 2 * (1 - blue) * chroma
        green = 1 - red - blue
        return cls(black, gain, rv, -blue * bu / green, -red * rv / green, bu)


class PixelPlan:
    """The kernel's inputs that are the same for every frame of a video, kept on the device."""

    def __init__(
        self,
        vertical: torch.Tensor,
        horizontal: torch.Tensor,
        quarter_turns: int,
        colour: Colour | None,
        affine: torch.Tensor,
        patch: tuple[int, int],
        dtype: torch.dtype,
    ) -> None:
        """`vertical` and `horizontal` are the upright image's [output, input] resize matrices.

        With a `colour`, frames are YUV planes: [count, 3 H / 2, W] in 4:2:0, or [count, 3 H, W] in
        4:4:4. Without one, they are RGB: [count, H, W, 3].
        `affine` is [2, 3]: each channel's scale and offset. The output is
        [count, patches, 3, *patch], with the patches in reading order.
        """
        self.vertical, self.horizontal, self.quarter_turns = vertical, horizontal, quarter_turns
        self.colour, self.affine, self.patch, self.dtype = colour, affine, patch, dtype
        area, columns = patch[0] * patch[1], len(horizontal) // patch[1]
        self.shape = (len(vertical) // patch[0] * columns, 3, *patch)
        y, x = (
            torch.arange(len(matrix), device=vertical.device) for matrix in (vertical, horizontal)
        )
        # Each axis has its resize matrix, and the offset in the output of each of its positions.
        rows = vertical, y // patch[0] * columns * 3 * area + y % patch[0] * patch[1]
        cols = horizontal, x // patch[1] * 3 * area + x % patch[1]
        # Each turn back towards the stored image swaps the axes, and reverses the former rows.
        for _ in range(quarter_turns):
            rows, cols = cols, (rows[0].flip(1), rows[1])
        self.source_size = rows[0].shape[1], cols[0].shape[1]
        self.out_size = len(rows[0]), len(cols[0])
        self.tables = [
            table
            for matrix, offsets in (rows, cols)
            for table in (matrix.half().contiguous(), _bands(matrix), offsets.int())
        ]


def _bands(matrix: torch.Tensor) -> torch.Tensor:
    """Returns the range of source positions that each tile of outputs uses, as [tiles, 2]."""
    rows, length = matrix.shape
    padded = torch.nn.functional.pad(matrix != 0, (0, 0, 0, -rows % TILE["OUT"]))
    used = padded.view(-1, TILE["OUT"], length).any(1).int()
    return torch.stack([used.argmax(1), length - used.flip(1).argmax(1)], 1).int()


@triton.jit  # type: ignore[untyped-decorator]
def _centred_level(value: tl.tensor) -> tl.tensor:
    """Rounds to 8 bits as a decoder would, and subtracts 128 to halve float16's later error."""
    return (tl.floor(tl.clamp(value, 0.0, 255.0) + 0.5) - 128.0).to(tl.float16)


# Sizes are not specialised, so that a new resolution does not mean a new compilation.
_SIZES = ["height", "width", "out_height", "out_width", "channel_stride", "chroma_shift"]


@triton.jit(do_not_specialize=_SIZES)  # type: ignore[untyped-decorator]
def pixels_kernel(
    frames_ptr: tl.tensor,
    out_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    row_bands_ptr: tl.tensor,
    row_offsets_ptr: tl.tensor,
    col_weights_ptr: tl.tensor,
    col_bands_ptr: tl.tensor,
    col_offsets_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channel_stride: tl.tensor,
    chroma_shift: tl.tensor,
    colour: tl.tuple,
    PLANAR: tl.constexpr,
    OUT: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    col_tile, row_tile = tl.program_id(0), tl.program_id(1)
    # Offsets within a frame fit 32 bits, but those within a chunk of large frames do not.
    frame = tl.program_id(2).to(tl.int64)
    area = height * width
    chroma_area = area >> 2 * chroma_shift
    frames_ptr += frame * (area + 2 * chroma_area)
    out_ptr += frame * (3 * out_height * out_width)
    i, j = row_tile * OUT + tl.arange(0, OUT), col_tile * OUT + tl.arange(0, OUT)
    top, bottom = tl.load(row_bands_ptr + 2 * row_tile), tl.load(row_bands_ptr + 2 * row_tile + 1)
    left, right = tl.load(col_bands_ptr + 2 * col_tile), tl.load(col_bands_ptr + 2 * col_tile + 1)
    black, gain, rv, gu, gv, bu = colour

    red = tl.zeros((OUT, OUT), tl.float32)
    green, blue = red, red
    for first_row in range(top, bottom, SOURCE):
        y = first_row + tl.arange(0, SOURCE)
        strip_red = tl.zeros((SOURCE, OUT), tl.float32)
        strip_green, strip_blue = strip_red, strip_red
        for first_col in range(left, right, SOURCE):
            x = first_col + tl.arange(0, SOURCE)
            inside = (y < bottom)[:, None] & (x < right)[None, :]
            at = y[:, None] * width + x[None, :]
            if PLANAR:
                # In 4:2:0, each chroma sample serves four pixels, as in swscale.
                chroma_row = (y >> chroma_shift) * (width >> chroma_shift)
                chroma = frames_ptr + area + chroma_row[:, None] + (x >> chroma_shift)[None, :]
                luma = (tl.load(frames_ptr + at, inside, 0).to(tl.float32) - black) * gain
                u = tl.load(chroma, inside, 0).to(tl.float32) - 128.0
                v = tl.load(chroma + chroma_area, inside, 0).to(tl.float32) - 128.0
                r, g, b = luma + rv * v, luma + gu * u + gv * v, luma + bu * u
            else:
                r = tl.load(frames_ptr + 3 * at, inside, 0).to(tl.float32)
                g = tl.load(frames_ptr + 3 * at + 1, inside, 0).to(tl.float32)
                b = tl.load(frames_ptr + 3 * at + 2, inside, 0).to(tl.float32)
            horizontal = tl.load(
                col_weights_ptr + j[None, :] * width + x[:, None],
                (j < out_width)[None, :] & (x < right)[:, None],
                0.0,
            )
            strip_red = tl.dot(_centred_level(r), horizontal, strip_red)
            strip_green = tl.dot(_centred_level(g), horizontal, strip_green)
            strip_blue = tl.dot(_centred_level(b), horizontal, strip_blue)
        vertical = tl.load(
            row_weights_ptr + i[:, None] * height + y[None, :],
            (i < out_height)[:, None] & (y < bottom)[None, :],
            0.0,
        )
        red = tl.dot(vertical, strip_red.to(tl.float16), red)
        green = tl.dot(vertical, strip_green.to(tl.float16), green)
        blue = tl.dot(vertical, strip_blue.to(tl.float16), blue)

    out_ptr += tl.load(row_offsets_ptr + i, i < out_height, 0)[:, None]
    out_ptr += tl.load(col_offsets_ptr + j, j < out_width, 0)[None, :]
    inside = (i < out_height)[:, None] & (j < out_width)[None, :]
    channels = red, green, blue
    for channel in tl.static_range(3):
        level = tl.clamp(channels[channel] + 128.0, 0.0, 255.0)
        value = level * tl.load(affine_ptr + channel) + tl.load(affine_ptr + 3 + channel)
        tl.store(out_ptr + channel * channel_stride, value, inside)


def pixels(frames: torch.Tensor, plan: PixelPlan) -> torch.Tensor:
    """Returns the tower's input for a chunk of frames. `PixelPlan` gives the shapes."""
    height, width = plan.source_size
    is_420 = plan.colour is not None and frames.shape[1] != 3 * height
    plane_rows = 3 * height // 2 if is_420 else 3 * height
    expected = (plane_rows, width) if plan.colour else (height, width, 3)
    if frames.shape[1:] != expected or frames.dtype != torch.uint8:
        raise ValueError(f"expected uint8 frames of {expected}, not {tuple(frames.shape[1:])}")
    out = frames.new_empty((len(frames), *plan.shape), dtype=plan.dtype)
    rows, columns = (triton.cdiv(size, TILE["OUT"]) for size in plan.out_size)
    colour = plan.colour or Colour.of(0, True)  # The kernel ignores it for RGB frames.
    pixels_kernel[(columns, rows, len(frames))](
        frames.contiguous(),
        out,
        plan.affine,
        *plan.tables,
        height,
        width,
        *plan.out_size,
        channel_stride=plan.patch[0] * plan.patch[1],
        chroma_shift=int(is_420),
        colour=tuple(vars(colour).values()),
        PLANAR=plan.colour is not None,
        num_warps=NUM_WARPS,
        **TILE,
    )
    return out


def planes_to_rgb(planes: torch.Tensor, colour: Colour, is_444: bool = False) -> torch.Tensor:
    """Converts YUV planes, by default in 4:2:0, to RGB: [count, H, W, 3] of uint8."""
    step = 1 if is_444 else 2
    height, width = planes.shape[1] * step // 3, planes.shape[2]
    y = (planes[:, :height].float() - colour.black) * colour.gain
    chroma = planes[:, height:].reshape(-1, 2, height // step, width // step).float() - 128
    u, v = chroma.repeat_interleave(step, 2).repeat_interleave(step, 3).unbind(1)
    rgb = y + colour.rv * v, y + colour.gu * u + colour.gv * v, y + colour.bu * u
    return torch.stack(rgb, -1).clamp_(0, 255).round_().to(torch.uint8)


def pixels_reference(frames: torch.Tensor, plan: PixelPlan) -> torch.Tensor:
    """Computes `pixels` in PyTorch."""
    is_444 = frames.shape[1] == 3 * plan.source_size[0]
    rgb = planes_to_rgb(frames, plan.colour, is_444) if plan.colour else frames
    upright = rgb.permute(0, 3, 1, 2).rot90(plan.quarter_turns, (2, 3)).float()
    levels = (plan.vertical @ (upright @ plan.horizontal.T)).clamp_(0, 255)
    scale, offset = plan.affine[:, :, None, None]
    values = levels * scale + offset
    patches: torch.Tensor = values.unflatten(3, (-1, plan.patch[1])).unflatten(
        2, (-1, plan.patch[0])
    )
    return patches.permute(0, 2, 4, 1, 3, 5).flatten(1, 2).to(plan.dtype)
