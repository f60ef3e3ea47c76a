"""The bodies of requests and answers, in the form of OpenAI's images API."""

import base64
import io
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...data.tokens import MAX_CHARACTERS
from .batching import Made

Prompt = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: Prompt
    seed: int = Field(default_factory=lambda: secrets.randbelow(2**31), ge=0, lt=2**63)
    truncation: Annotated[float, Field(gt=0, le=2)] | None = None
    step: Annotated[int, Field(ge=0)] | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(default=100, ge=0, le=100)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class Generation(Request):
    n: int = Field(default=1, ge=1, le=10)
    size: str = "auto"
    background: Literal["auto", "opaque"] = "auto"
    stream: Literal[False] = False
    # Clients send these by habit, and they change nothing here.
    model: str = ""
    moderation: str = ""
    quality: str = ""
    safety_identifier: str = ""
    style: str = ""
    user: str = ""


class Interpolation(Request):
    other: Prompt
    frames: int = Field(default=10, ge=1, le=24)


def answer(request: Request, images: Sequence[Made], notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`notes` say how each image was made. They go into its entry and, with the prompt, into a PNG itself."""
    data = []
    for made, own in zip(images, notes, strict=True):
        facts = {**own, "step": made.step, **({"truncation": made.truncation} if made.truncation else {})}
        file = base64.b64encode(_encoded(request, made, {"prompt": request.prompt, **facts})).decode()
        if request.response_format == "url":  # nothing is stored, so the address is the image
            file = f"data:image/{request.output_format};base64,{file}"
        data.append({request.response_format: file, **facts})
    size = len(images[0].pixels)
    body = {"created": int(time.time()), "data": data, "output_format": request.output_format, "size": f"{size}x{size}"}
    return body | ({"warning": images[0].warning} if images[0].warning else {})


def _encoded(request: Request, made: Made, notes: dict[str, Any]) -> bytes:
    file, text = io.BytesIO(), PngInfo()
    for key, value in notes.items():
        text.add_text(key, str(value))
    options = {"pnginfo": text, "compress_level": 1, "quality": request.output_compression}  # each takes its own
    Image.fromarray(made.pixels).save(file, request.output_format, **options)
    return file.getvalue()
