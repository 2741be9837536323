"""Decoded frames to a vision tower's input in one pass: colour, resize, rotation, scale and layout.

A resize is linear and separable, so any chain of them is `down @ picture @ across.T`. Both matrices
are banded. A program makes one tile of the output: it converts just the source pixels in its band
to RGB, and multiplies them through on the tensor cores. Rotation and the patch layout only decide
where a value is stored, which two tables of offsets give.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

GPU_TILE = {"OUT": 64, "SOURCE": 32}  # A larger SOURCE runs out of registers on sm_86.
# The interpreter pays for each operation, and little for its size.
TILE = {"OUT": 256, "SOURCE": 256} if triton.knobs.runtime.interpret else GPU_TILE
NUM_WARPS = 8

# The red and blue weights of luma, by matrix number (ITU-T H.273). The rest are read as BT.601.
_BT601 = (0.299, 0.114)
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


@dataclass(frozen=True)
class Colour:
    """With u and v less 128: R = y + rv v, G = y + gu u + gv v, B = y + bu u."""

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
        rv, bu, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
        return cls(black, gain, rv, -blue * bu / green, -red * rv / green, bu)


class PixelPlan:
    """All that is the same for every frame of a video, on the device."""

    def __init__(
        self,
        down: torch.Tensor,
        across: torch.Tensor,
        quarter_turns: int,
        colour: Colour | None,
        affine: torch.Tensor,
        patch: tuple[int, int],
        dtype: torch.dtype,
    ) -> None:
        """`down` and `across` are the [output, input] matrices for the upright picture.

        Frames are planes, [count, 3 H / 2, W] in 4:2:0 or [count, 3 H, W] in 4:4:4, or with no
        `colour` RGB, [count, H, W, 3].
        `affine` is [2, 3]: each channel's scale and offset. The output is
        [count, patches, 3, *patch], with the patches in reading order.
        """
        self.down, self.across, self.quarter_turns = down, across, quarter_turns
        self.colour, self.affine, self.patch, self.dtype = colour, affine, patch, dtype
        area, columns = patch[0] * patch[1], len(across) // patch[1]
        self.shape = (len(down) // patch[0] * columns, 3, *patch)
        y, x = (torch.arange(len(matrix), device=down.device) for matrix in (down, across))
        rows = down, y // patch[0] * columns * 3 * area + y % patch[0] * patch[1]
        cols = across, x // patch[1] * 3 * area + x % patch[1]
        # Turning back to the stored picture swaps the axes, and reverses the one that was rows.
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
    """For each tile of outputs, the first source position that it uses and one past the last."""
    rows, length = matrix.shape
    padded = torch.nn.functional.pad(matrix != 0, (0, 0, 0, -rows % TILE["OUT"]))
    used = padded.view(-1, TILE["OUT"], length).any(1).int()
    return torch.stack([used.argmax(1), length - used.flip(1).argmax(1)], 1).int()


@triton.jit  # type: ignore[untyped-decorator]
def _centred_level(value: tl.tensor) -> tl.tensor:
    """Rounded to 8 bits like a decoder's RGB. Centring on 0 halves float16's rounding later."""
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
    # Offsets within a frame fit 32 bits, but those across a chunk of large frames do not.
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
            across = tl.load(
                col_weights_ptr + j[None, :] * width + x[:, None],
                (j < out_width)[None, :] & (x < right)[:, None],
                0.0,
            )
            strip_red = tl.dot(_centred_level(r), across, strip_red)
            strip_green = tl.dot(_centred_level(g), across, strip_green)
            strip_blue = tl.dot(_centred_level(b), across, strip_blue)
        down = tl.load(
            row_weights_ptr + i[:, None] * height + y[None, :],
            (i < out_height)[:, None] & (y < bottom)[None, :],
            0.0,
        )
        red = tl.dot(down, strip_red.to(tl.float16), red)
        green = tl.dot(down, strip_green.to(tl.float16), green)
        blue = tl.dot(down, strip_blue.to(tl.float16), blue)

    out_ptr += tl.load(row_offsets_ptr + i, i < out_height, 0)[:, None]
    out_ptr += tl.load(col_offsets_ptr + j, j < out_width, 0)[None, :]
    inside = (i < out_height)[:, None] & (j < out_width)[None, :]
    channels = red, green, blue
    for channel in tl.static_range(3):
        level = tl.clamp(channels[channel] + 128.0, 0.0, 255.0)
        value = level * tl.load(affine_ptr + channel) + tl.load(affine_ptr + 3 + channel)
        tl.store(out_ptr + channel * channel_stride, value, inside)


def pixels(frames: torch.Tensor, plan: PixelPlan) -> torch.Tensor:
    height, width = plan.source_size
    is_420 = plan.colour is not None and frames.shape[1] != 3 * height
    expected = (3 * height >> is_420, width) if plan.colour else (height, width, 3)
    if frames.shape[1:] != expected or frames.dtype != torch.uint8:
        raise ValueError(f"expected uint8 frames of {expected}, not {tuple(frames.shape[1:])}")
    out = frames.new_empty((len(frames), *plan.shape), dtype=plan.dtype)
    rows, columns = (triton.cdiv(size, TILE["OUT"]) for size in plan.out_size)
    pixels_kernel[(columns, rows, len(frames))](
        *(frames.contiguous(), out, plan.affine, *plan.tables),
        *(height, width, *plan.out_size, plan.patch[0] * plan.patch[1], int(is_420)),
        tuple(vars(plan.colour or Colour.of(0, True)).values()),
        PLANAR=plan.colour is not None,
        num_warps=NUM_WARPS,
        **TILE,
    )
    return out


def planes_to_rgb(planes: torch.Tensor, colour: Colour, is_444: bool = False) -> torch.Tensor:
    """Planes, by default in 4:2:0, to [count, H, W, 3] of uint8."""
    step = 1 if is_444 else 2
    height, width = planes.shape[1] * step // 3, planes.shape[2]
    y = (planes[:, :height].float() - colour.black) * colour.gain
    chroma = planes[:, height:].reshape(-1, 2, height // step, width // step).float() - 128
    u, v = chroma.repeat_interleave(step, 2).repeat_interleave(step, 3).unbind(1)
    rgb = y + colour.rv * v, y + colour.gu * u + colour.gv * v, y + colour.bu * u
    return torch.stack(rgb, -1).clamp_(0, 255).round_().to(torch.uint8)


def pixels_reference(frames: torch.Tensor, plan: PixelPlan) -> torch.Tensor:
    """`pixels` in PyTorch."""
    is_444 = frames.shape[1] == 3 * plan.source_size[0]
    rgb = planes_to_rgb(frames, plan.colour, is_444) if plan.colour else frames
    upright = rgb.permute(0, 3, 1, 2).rot90(plan.quarter_turns, (2, 3)).float()
    levels = (plan.down @ (upright @ plan.across.T)).clamp_(0, 255)
    scale, offset = plan.affine[:, :, None, None]
    values = levels * scale + offset
    patches: torch.Tensor = values.unflatten(3, (-1, plan.patch[1])).unflatten(
        2, (-1, plan.patch[0])
    )
    return patches.permute(0, 2, 4, 1, 3, 5).flatten(1, 2).to(plan.dtype)
