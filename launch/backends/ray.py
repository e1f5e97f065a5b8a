"""Ray Train: the script runs here, as on the local backend, and train/ray_entry.py takes torchrun's place."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..errors import UserError
from ..traits import Traits
from .local import Local

if TYPE_CHECKING:
    from ..plan import Plan


class Ray(Local):
    traits = Traits(prepares_data=False, uses_ray=True, longest_pause=0.2)

    def traits_for(self, settings: Settings) -> Traits:
        return self.traits._replace(runs_here=settings["RAY_ADDRESS"] in ("", "local"))

    def place(self, settings: Settings) -> str:
        return "ray"

    def check(self, plan: Plan) -> Plan:
        address = plan.settings["RAY_ADDRESS"] or "local"
        if "://" in address:
            raise UserError(
                "the driver must run on a node of the Ray cluster: set RAY_ADDRESS to auto or HOST:PORT there"
            )
        return plan.with_env(RAY_ADDRESS=address)


BACKEND = Ray()
