"""jedic models"""

from jedic.cli import output


def command() -> None:
    """List the built-in networks, which any command takes as zoo:NAME."""
    from jedic.models.zoo.catalog import MODELS, SHAPES

    output.table(
        ["model", ">input", ">classes", "weights", "network"],
        (
            (
                f"zoo:{name}",
                f"{model.size}x{model.size}",
                model.classes,
                "trained" if name == SHAPES else "seeded",
                model.about,
            )
            for name, model in MODELS.items()
        ),
    )
    output.say("\nSeeded weights are for timing and detect nothing. Give yours with --weights.")
    output.say("Change the size with --input-shape, and the number of classes with --classes.")
