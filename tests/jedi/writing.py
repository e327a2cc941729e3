"""Write JEDI configuration files."""

from pathlib import Path


def config_text(*instances):
    """A key whose value is None is left out. The first instance's keys start on line 5."""
    groups = [
        "{\n" + "".join(f'\t{k} = "{v}";\n' for k, v in keys.items() if v is not None) + "}"
        for keys in instances
    ]
    listed = ",\n".join(groups)
    return f'configs = {{\ninstance_num = "{len(groups)}"\ninstances = (\n{listed}\n)\n}}\n'


def write_config(*instances, path="jedi.cfg"):
    Path(path).write_text(config_text(*instances), encoding="utf-8")
    return Path(path)
