"""Sphinx's settings, for `make docs`. It reads the sources, so nothing needs to be compiled."""

project = "halfwatch"
extensions = ["myst_parser", "breathe", "autoapi.extension", "sphinx.ext.autodoc"]
html_theme = "sphinx_book_theme"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"

breathe_projects = {project: "../build/docs/doxygen/xml"}
breathe_default_project = project

autoapi_dirs = ["../python/halfwatch"]
autoapi_generate_api_docs = False
