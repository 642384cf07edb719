"""Our key in Axolotl's config, which would otherwise drop it. Only Axolotl imports this."""

from typing import Any

from pydantic import BaseModel


class TorchopsArgs(BaseModel):
    torchops_ds: dict[str, Any] | None = None
