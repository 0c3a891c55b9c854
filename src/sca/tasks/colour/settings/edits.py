"""An edit of a colour model, as a user declares it."""

from sca.settings.edits import BaseEdit
from sca.settings.errors import ScaError, describe_unknown
from sca.settings.fields import resolve_slices
from sca.tasks.colour.settings.applied_edit import AppliedEdit, Roles
from sca.tasks.colour.settings.recipe import Recipe
from sca.tasks.colour.settings.task_config import TaskConfig


class Edit(BaseEdit):
    """An edit that selects tokens by their roles, and that may target any op if it has an axis or a direction."""

    roles: Roles

    def _describe_unknown_target(self, target: str, task: TaskConfig) -> str | None:
        if self.axis or self.direction:
            return None if target in task.ops else describe_unknown("op", target, task.ops)
        return super()._describe_unknown_target(target, task)

    def check_recipe(self, recipe: Recipe) -> None:
        """Check the positions in `roles` too."""
        super().check_recipe(recipe)
        line_length = recipe.task.longest_line
        for position in self.roles:
            if isinstance(position, int) and not -line_length <= position < line_length:
                raise ScaError(f"roles: a line has at most {line_length} tokens, so there is no position {position}.")

    def resolve(self, recipe: Recipe, dose: float) -> AppliedEdit:
        """Return this edit at `dose` for a model of `recipe`, or raise `ScaError` as `check_recipe` does."""
        self.check_recipe(recipe)
        if self.fitted:
            raise ScaError("fitted: such an edit is only measured. To keep one on, use a `removal` or a `direction`.")
        axes = self.axis or ()
        if not (self.axis or self.direction):
            axes = tuple(map(recipe.task.concepts.index, self.get_targets(recipe.task)))
        return AppliedEdit(
            kind=self.kind,
            axes=axes,
            directions=self.direction or (),
            slices=resolve_slices(self.slices, recipe.model.blocks),
            roles=self.roles,
            dose=dose,
        )
