"""LSViT: a Swin block whose keys and values are average-pooled (EMSHA)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WINDOW_SIZE = 10  # divides the 80, 40 and 20 cells of a 640 px tile
_POOL_SIZE = 2
_SHIFT_SIZE = 4  # about half a window, and even, so that no pooled cell spans the wrap-around
_HEAD_CHANNELS = 32


class LSViT(nn.Module):
    """Takes a feature map of any multiple of `window_size`. Shifted windows extend into zero padding."""

    def __init__(self, channels: int, window_size: int, shift: int) -> None:
        super().__init__()
        self.channels = channels
        self.window_size = window_size
        self.shift = shift
        self.pool_size = _POOL_SIZE if window_size > _POOL_SIZE else 1  # attention needs more than one key
        self.query_count = window_size**2
        self.key_count = (window_size // self.pool_size) ** 2
        self.head_count = channels // _HEAD_CHANNELS if channels % _HEAD_CHANNELS == 0 else 1
        self.attention_norm = nn.LayerNorm(channels)
        self.mlp_norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)
        self.project = nn.Linear(channels, channels)
        self.position = nn.Parameter(torch.zeros(self.head_count * self.query_count * self.key_count))
        self.mlp = nn.Sequential(nn.Linear(channels, 2 * channels), nn.SiLU(), nn.Linear(2 * channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        x = x + (self._apply_shifted_attention if self.shift else self._apply_attention)(self.attention_norm(x))
        return (x + torch.as_tensor(self.mlp(self.mlp_norm(x)))).permute(0, 3, 1, 2)

    def _apply_shifted_attention(self, x: Tensor) -> Tensor:
        start = self.window_size - self.shift
        # `functional.pad` would export with the ConstantOfShape operator, which not every runtime has.
        x = torch.cat([0 * x[:, :start], x, 0 * x[:, : self.shift]], dim=1)
        x = torch.cat([0 * x[:, :, :start], x, 0 * x[:, :, : self.shift]], dim=2)
        return self._apply_attention(x)[:, start : -self.shift, start : -self.shift]

    def _apply_attention(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is (N, H, W, channels), and `mask` (windows, 1, queries, keys) is added to the logits."""
        batch_size, height, width, _ = x.shape
        size = self.window_size
        head_channels = self.channels // self.head_count

        def split_heads(tokens: Tensor, token_count: int) -> Tensor:  # (N × windows, heads, tokens, channels)
            return tokens.reshape(-1, token_count, self.head_count, head_channels).transpose(1, 2)

        pooled = self._pool_windows(x)
        query = split_heads(self.query(_partition_windows(x, size)), self.query_count) * head_channels**-0.5
        bias = self.position.view(self.head_count, self.query_count, self.key_count)
        logits = query @ split_heads(self.key(pooled), self.key_count).transpose(2, 3) + bias
        if mask is not None:
            shape = (self.head_count, self.query_count, self.key_count)
            logits = (logits.reshape(-1, mask.shape[0], *shape) + mask).reshape(-1, *shape)
        attended = (logits.softmax(dim=3) @ split_heads(self.value(pooled), self.key_count)).transpose(1, 2)
        attended = attended.reshape(batch_size * (height // size), width // size, size, size * self.channels)
        attended = attended.transpose(1, 2).reshape(batch_size, height, width, self.channels)
        return torch.as_tensor(self.project(attended))

    def _pool_windows(self, x: Tensor) -> Tensor:
        pooled = functional.avg_pool2d(x.permute(0, 3, 1, 2), self.pool_size).permute(0, 2, 3, 1)
        return _partition_windows(pooled, self.window_size // self.pool_size)


class CyclicLSViT(LSViT):
    """Swin's cyclic shift, on a square feature map of `side` cells."""

    mask: Tensor

    def __init__(self, channels: int, side: int, is_shifted: bool) -> None:
        super().__init__(channels, WINDOW_SIZE, _SHIFT_SIZE if is_shifted and side > WINDOW_SIZE else 0)
        self.side = side
        # Cells that the cyclic shift wraps around an edge must not attend to their new neighbours.
        is_wrapped = (torch.arange(side) >= side - self.shift).float()
        region = (2 * is_wrapped[:, None] + is_wrapped)[None, :, :, None]
        key_regions = self._pool_windows(region).transpose(1, 2)
        is_masked = _partition_windows(region, WINDOW_SIZE) != key_regions  # (windows, queries, keys)
        self.register_buffer("mask", -100.0 * is_masked[:, None], persistent=False)

    def _apply_shifted_attention(self, x: Tensor) -> Tensor:
        return _roll_map(self._apply_attention(_roll_map(x, self.shift), self.mask), self.side - self.shift)


def _roll_map(x: Tensor, shift: int) -> Tensor:
    """Shift the map cyclically up and left. Every runtime supports slices with constant, positive bounds."""
    x = torch.cat([x[:, shift:], x[:, :shift]], dim=1)
    return torch.cat([x[:, :, shift:], x[:, :, :shift]], dim=2)


def _partition_windows(x: Tensor, window_size: int) -> Tensor:
    """Reshape (N, H, W, channels) to (N × windows, window², channels)."""
    channels = int(x.shape[3])
    # With -1 beside a dynamic length, TensorRT's upper bound on the tensor's size overflows 32 bits.
    row_count = x.shape[0] * (x.shape[1] // window_size)
    rows = x.reshape(row_count, window_size, x.shape[2] // window_size, window_size * channels)
    return rows.transpose(1, 2).reshape(-1, window_size**2, channels)
