"""Sphinx's settings, for `make docs`. It reads the sources, so nothing needs to be compiled."""

project = "halfwatch"
extensions = ["myst_parser", "breathe", "autoapi.extension", "sphinx.ext.autodoc"]
html_theme = "sphinx_book_theme"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
python_use_unqualified_type_names = True

breathe_projects = {project: "../build/docs/doxygen/xml"}
breathe_default_project = project
breathe_show_include = False

autoapi_dirs = ["../python/halfwatch"]
autoapi_generate_api_docs = False
autodoc_default_options = {"members": True, "member-order": "bysource"}
