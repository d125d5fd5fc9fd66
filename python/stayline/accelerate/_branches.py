"""Tells from the program's source whether the other replicas will come to the present call.

Under DDP a save needs no other process, so programs often have it under `if is_main_process`. At
run time the leader cannot tell that from one that all replicas call, and wait for.
"""

import ast
import functools
import linecache
import re

from stayline.accelerate import _variables

_OF_THE_MAIN_PROCESS = re.compile(r"main_process|process_index|\bis_main\b")


def only_main_is_here() -> bool:
    return any(
        frame.f_lineno in lines
        for frame in _variables.stack()
        for lines in _branches_in(frame.f_code.co_filename)
    )


@functools.cache
def _branches_in(file: str) -> list[range]:
    """The lines that run or not, depending on which process this is."""
    source = "".join(linecache.getlines(file))
    if not _OF_THE_MAIN_PROCESS.search(source):
        return []
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since it was run.
        return []
    found = []
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.If | ast.IfExp):
                continue
            if _OF_THE_MAIN_PROCESS.search(ast.unparse(node.test)):
                leaves = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)
                last = getattr(parent if leaves else node, "end_lineno", None) or node.lineno
                found.append(range(node.lineno, last + 1))
    return found
