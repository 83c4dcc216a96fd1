"""Build hook: put the notebooks, profiles and embedded data in the wheel, for `core.resources.bundled`."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        if version == "editable":  # reads the checkout itself
            return
        root = Path(self.root)
        for file in [root / "settings.ini", *root.glob("nbs/**/*"), *root.glob("data/**/*")]:
            relative = file.relative_to(root).as_posix()
            if file.is_file() and not self.build_config.path_is_excluded(relative):  # by .gitignore
                build_data["force_include"][str(file)] = f"rag_circuits/_bundled/{relative}"
