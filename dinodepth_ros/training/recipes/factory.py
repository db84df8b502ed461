"""Creates the configured recipe and its initial head."""

from dinodepth_ros.models.architectures.loading import FrozenEncoder, load_head
from dinodepth_ros.models.architectures.planes_head import PlanesHead
from dinodepth_ros.models.model import EIGEN
from dinodepth_ros.training.config import ADAPT, DYNAMIC, MONOCULAR, MULTIFRAME, STEREO, SUPERVISED
from dinodepth_ros.training.recipes.adapt import AdaptRecipe
from dinodepth_ros.training.recipes.base import Recipe
from dinodepth_ros.training.recipes.dynamic import DynamicRecipe
from dinodepth_ros.training.recipes.multiframe import MultiframeRecipe
from dinodepth_ros.training.recipes.self_supervised import MonocularRecipe, StereoRecipe
from dinodepth_ros.training.recipes.supervised import EigenRecipe, PlanesRecipe, SupervisedRecipe
from dinodepth_ros.training.resolved_config import ResolvedTrainingConfig

RECIPE_TYPES: dict[str, type[Recipe]] = {
    ADAPT: AdaptRecipe,
    SUPERVISED: SupervisedRecipe,
    STEREO: StereoRecipe,
    MONOCULAR: MonocularRecipe,
    MULTIFRAME: MultiframeRecipe,
    DYNAMIC: DynamicRecipe,
}


def create_recipe(config: ResolvedTrainingConfig, encoder: FrozenEncoder) -> Recipe:
    source = config.initial_weights
    if source and source.head_type == config.head_type:
        head, is_trained = load_head(source, encoder), True
    else:
        head, is_trained = encoder.build_head(config.head_type, config.disabled_parts), False
    if not isinstance(head, PlanesHead):
        recipe_type = EigenRecipe if config.head_type == EIGEN else RECIPE_TYPES[config.recipe]
        return recipe_type(head, is_trained=is_trained, auto_mask=config.auto_mask)
    if source and head.lite and not is_trained:
        head.lite.load_state_dict(load_head(source, encoder).state_dict())
    return PlanesRecipe(head, config.disabled_parts)
