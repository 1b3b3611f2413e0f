"""`scaling topo`"""

import click

from scaling.hardware.discovery import discover
from scaling.records.storage import to_json
from scaling.report.text.topology import print_topology


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the record as JSON.")
def command(as_json: bool) -> None:
    """Show this machine's GPUs and NICs, and the paths between them."""
    topology = discover()
    if as_json:
        print(to_json([topology]))
    else:
        print_topology(topology)
