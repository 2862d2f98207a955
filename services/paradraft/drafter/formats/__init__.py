"""The config.json of each checkpoint format. docs/reference/drafters.md describes them."""

from collections.abc import Callable
from typing import Any

from paradraft.core.errors import UserError
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.formats import flat, specforge, speculators
from paradraft.models.spec import Dimensions


def parse_config(
    config: dict[str, Any],
    name: str,
    model: Dimensions,
    find_mask_token: Callable[[], int | None] = lambda: None,
) -> DrafterConfig:
    """Detects the format. The verifier, `model`, decides the taps when a config leaves them out."""
    try:
        if "speculators_model_type" in config:
            return speculators.parse(config, model)
        config = specforge.translate(config, find_mask_token)
        if "dflash_config" in config or config.get("architectures") == ["DFlashDraftModel"]:
            return flat.parse_zlab(config, model)
        if "target_layer_ids" in config:
            return flat.parse_deepspec(config)
        return flat.parse_eagle(config, model)
    except UserError as error:
        raise UserError(f"Cannot use the drafter {name}. {error}") from error
    except KeyError as error:
        raise UserError(f"The config.json of the drafter {name} lacks {error}.") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"The config.json of the drafter {name} is wrong: {error}.") from error


def describe_config(config: DrafterConfig, dtype: str) -> dict[str, Any]:
    """In the Speculators format, if that can hold it."""
    return (speculators if speculators.can_hold(config) else flat).describe(config, dtype)
