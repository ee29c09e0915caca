"""The body of a request to OpenAI's /v1/chat/completions, as far as serve.py follows it."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

import tpkit

Count = Annotated[int, Field(ge=1, lt=2**62)]
StopString = Annotated[str, Field(max_length=1000)]


class Strict(BaseModel):
    """Refuses by name any field that it does not know, unless that is null."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None and value != []}


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        parts = self.content
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(Strict):
    include_usage: bool = False


class ChatRequest(Strict):
    messages: list[ChatMessage]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These change nothing.
    model: str = ""
    user: str = ""
    n: Literal[1] = 1
    top_logprobs: Literal[0] = 0
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: tpkit.Sampling) -> tpkit.Sampling:
        names = {field.name for field in dataclasses.fields(defaults)}
        return dataclasses.replace(defaults, **self.model_dump(include=names, exclude_none=True))
