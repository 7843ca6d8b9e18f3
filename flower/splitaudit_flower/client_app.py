"""A SuperNode plays the parties whose folders its node config names."""

from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

import splitaudit
from splitaudit_attacker.malicious import record_failure

app = ClientApp()


@app.train()
def play(message: Message, context: Context) -> Message:
    """One message stands for the whole run."""
    if not (names := str(context.node_config.get("folders", ""))):
        raise splitaudit.InputError("start this SuperNode with --node-config 'folders=\"DIR/client-0,DIR/client-1\"'")
    folders, server = [Path(name.strip()) for name in names.split(",")], str(message.content["run"]["server"])
    attackers = [folder for folder in folders if folder.name.startswith("attacker-")]
    if attackers and len(attackers) < len(folders):
        raise splitaudit.InputError("a node is honest or malicious: give it clients' folders or attackers', not both")
    pending = str(message.content["run"]["pending"]).split(",")
    for folder in (folder for name in pending for folder in attackers if folder.name == name):
        try:
            splitaudit.attack(folder, server=server, progress=False)
        except splitaudit.RunError as error:  # It is the scorer's to report, so that the others still run.
            record_failure(folder, str(error))
    if not attackers and message.content["run"]["needs_clients"]:
        splitaudit.client(*folders, server=server, progress=False)
    return Message(
        RecordDict({"run": ConfigRecord({"played": ",".join(folder.name for folder in folders)})}), reply_to=message
    )
