"""Networks, as plain modules."""

from fieldguide.models.backbone import Backbone
from fieldguide.models.stack import LayerStack

__all__ = ["Backbone", "LayerStack"]
