"""import-linter leaves out the imports that are only for annotations. Here they count."""

import grimp


def test_no_files_or_folders_import_each_other_in_a_circle():
    graph = grimp.build_graph("rl_lightning", exclude_type_checking_imports=False, cache_dir=None)
    packages = [name for name in graph.modules if graph.find_children(name)]
    assert "rl_lightning.training.lightning" in packages
    assert not {edge for package in packages for edge in graph.nominate_cycle_breakers(package)}
