"""Lists the software of a machine or a container. It takes two reads, since each is slow in a container."""

from collections.abc import Mapping, Sequence

from stoker.installed import pythons, toolkits
from stoker.installed.file_readers import FileReader, Query
from stoker.installed.model import Installation

VARIABLES = ("PATH", "PYTHONPATH", *toolkits.VARIABLES)
"""The variables by which a job chooses among installations."""


def find_installed(
    reader: FileReader,
    variables: Mapping[str, str],
    project_folders: Sequence[str],
    workspace: str = "",
    other_folders: Mapping[str, str] = {},
) -> list[Installation]:
    """Return the toolkits, and each Python with its packages. Raise OSError if the files cannot be read.

    Virtual environments are looked for in `workspace` and `other_folders`.
    """
    python_search = pythons.PythonSearch(variables, workspace, other_folders)
    toolkit_search = toolkits.ToolkitSearch(variables)
    programs = reader.read([*python_search.queries(), *toolkit_search.queries()])
    found, version_queries = python_search.pythons(programs), toolkit_search.version_queries(programs)
    answers = reader.read([*version_queries, *(query for python in found for query in python.queries())])
    installed = [toolkits.installation(version_queries, answers)]
    for python in found:
        installed += pythons.installations(python, answers, project_folders)
    return installed


def operating_system(reader: FileReader) -> str:
    """Return a name such as "Ubuntu 24.04.1 LTS", or an empty string."""
    query = Query("text", "/etc", "os-release")
    lines = (line for found in reader.read([query])[query] for line in found.content.splitlines())
    return next((line.partition("=")[2].strip("\"'") for line in lines if line.startswith("PRETTY_NAME=")), "")
