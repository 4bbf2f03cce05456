"""No module of zbroker is part of an import cycle, counting TYPE_CHECKING and function-level imports."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_a_topological_order():
    graph = grimp.build_graph("zbroker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    # A cycle raises CycleError, which lists its modules.
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
