"""MiniMax-H3's last layer, in the form whose time embedding is a table."""

import torch
import torch.nn.functional as F

from tpkit.moves import Move
from tpkit.partitions import Segment, localize_segments
from tpkit.sequence_parallel import SequenceParallelContext
from tpkit.shares import Split, one_each, sliced

Outputs = tuple[torch.Tensor, torch.Tensor]


class H3FinalLayer(torch.nn.Module):
    """A norm modulated by time, then a video head and an audio head, all in float32.

    A segment is `(start, stop, index)`: the tokens of an output, and which timestep they have.
    """

    table: torch.Tensor

    def __init__(
        self,
        table: torch.Tensor,
        norm_weight: torch.Tensor,
        modulation_weight: torch.Tensor,
        modulation_bias: torch.Tensor,
        video_weight: torch.Tensor,
        video_bias: torch.Tensor,
        audio_weight: torch.Tensor,
        audio_bias: torch.Tensor,
        *,
        hidden_size: int,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        if table.ndim != 2 or len(table) < 2:
            raise ValueError(
                f"the table has shape {list(table.shape)}, expected [at least 2, width]"
            )
        if norm_weight.shape != (hidden_size,):
            raise ValueError(
                f"norm_weight has shape {list(norm_weight.shape)}, not [{hidden_size}]"
            )
        self.hidden_size, self.eps = hidden_size, eps
        self.register_buffer("table", table.float())
        self.norm_weight = _frozen(norm_weight)
        self.modulation = _linear(modulation_weight, modulation_bias)
        self.video = _linear(video_weight, video_bias)
        self.audio = _linear(audio_weight, audio_bias)

    def forward(
        self,
        hidden: torch.Tensor,
        timesteps: torch.Tensor,
        video_segment: Segment,
        audio_segment: Segment,
    ) -> Outputs:
        """The video and audio outputs, from `hidden` [..., tokens, hidden_size]."""
        for segment in (video_segment, audio_segment):
            _require_within(segment, hidden.shape[-2], len(timesteps))
        return (
            self.video(self._normed(hidden, timesteps, video_segment)),
            self.audio(self._normed(hidden, timesteps, audio_segment)),
        )

    def forward_sequence_parallel(
        self,
        hidden: torch.Tensor,
        timesteps: torch.Tensor,
        video_segment: Segment,
        audio_segment: Segment,
        context: SequenceParallelContext,
    ) -> Outputs:
        """Both whole outputs on every rank, from the rank's own tokens. All ranks must call it."""
        first, last = context.local_token_range
        if hidden.shape[-2] != last - first:
            raise ValueError(
                f"the final layer was given shape {list(hidden.shape)} on a rank that owns "
                f"{last - first} tokens"
            )

        def output(head: torch.nn.Module, segment: Segment) -> torch.Tensor:
            _require_within(segment, context.token_ranges[-1][1], len(timesteps))
            start, stop, index = segment
            (own,) = localize_segments([segment], first, last) or [(0, 0, index)]
            held = Split(-2, stop - start, sliced(one_each(context.token_ranges), (start, stop), 1))
            # The outputs are gathered, since they are far narrower than the hidden states.
            gather = Move("the final layer's all_gather", context.group, held, None)
            return gather(head(self._normed(hidden, timesteps, own)))

        return output(self.video, video_segment), output(self.audio, audio_segment)

    def _normed(
        self, hidden: torch.Tensor, timesteps: torch.Tensor, segment: Segment
    ) -> torch.Tensor:
        start, stop, index = segment
        place = torch.as_tensor(timesteps[index]).to(self.table).clamp(0, 1) * (len(self.table) - 1)
        below = place.long().clamp(max=len(self.table) - 2)
        time = torch.lerp(self.table[below], self.table[below + 1], place - below)
        shift, scale = self.modulation(time).chunk(2)
        tokens = hidden[..., start:stop, :].float()
        normed = F.rms_norm(tokens, [self.hidden_size], self.norm_weight, self.eps)
        return torch.addcmul(shift, normed, 1 + scale)


def _require_within(segment: Segment, tokens: int, timesteps: int) -> None:
    start, stop, index = segment
    if not (0 <= start <= stop <= tokens and 0 <= index < timesteps):
        raise ValueError(f"segment {segment} is outside {tokens} tokens and {timesteps} timesteps")


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor.float(), requires_grad=False)


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = _frozen(weight), _frozen(bias)
    return linear
