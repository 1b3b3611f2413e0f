"""Arguments that the reading commands share."""

import click

paths_argument = click.argument("given", nargs=-1, required=True, metavar="PATH...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
