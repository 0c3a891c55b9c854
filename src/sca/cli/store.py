"""`sca store`: what is stored, and pruning what no experiment uses."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from sca.cache import stamps
from sca.cache.inventory import StoreItem, list_items
from sca.cache.store import Store, combine_hashes, read_manifest
from sca.cli.project import confirm_deletion, require_project, resolve_possible_experiments
from sca.settings.config import load_config
from sca.settings.errors import ScaError
from sca.settings.files import path_exists
from sca.tasks.protocol import load_any_checkpoint
from sca.workflow.job_keys import Project, get_entry_prefix


def find_users(store: Store, config_paths: Sequence[Path]) -> dict[str, dict[str, None]]:
    """Map each key, or prefix of a key, to its users: experiments at any scale, and the results of any project."""
    users: dict[str, dict[str, None]] = defaultdict(dict)
    for keys in resolve_possible_experiments(config_paths):
        name = keys.experiment.name
        for keep_stored_runs in (False, True):  # it may be set on the command line
            config = keys.config.model_copy(update={"keep_stored_runs": keep_stored_runs, "store": store.root})
            for key in Project(config)[name].list_store_keys():
                users[key][f"{name} ({config.scale})"] = None
    try:
        for project in dict.fromkeys([Path.cwd(), *store.list_projects()]):
            if not path_exists(project):
                print(f"The project {project} has used this store and is not found, so its results are not counted.")
            results = Path("results") if project == Path.cwd() else project / "results"
            for output, key in stamps.list_stamps(results):
                user = str(results / output.relative_to(results).parts[0])
                users[key][user] = users[get_entry_prefix(key)][user] = None
    except OSError as error:
        raise ScaError(f"cannot determine which entries are in use: {error.filename}: {error.strerror}.") from None
    return users


def _list_unfinished_keys(items: Sequence[StoreItem]) -> set[str]:
    """Return the keys of runs with a resume state, and of their parents: a fork resumes only from the same parent."""
    states = [item for item in items if item.kind == "resume"]
    sources = set()
    for state in states:
        state.path.open("rb").close()  # raises if it is unreadable, which `load` would report as damage
        with suppress(ScaError):
            sources.add(load_any_checkpoint(state.path, arrays=False).about.get("sources"))
    keys = {state.key for state in states}
    for item in items:
        manifest = read_manifest(item.path) if item.kind == "train" else None
        if manifest and any(combine_hashes([checksum]) in sources for checksum in manifest["files"].values()):
            keys.add(item.key)
    return keys


def _delete_item(store: Store, item: StoreItem) -> bool:
    try:
        with store.create_lock(item.key).acquire(blocking=False):
            item.delete()
    except Timeout:
        print(f"Kept {item.path}: a job is using it.")
        return False
    if path_exists(item.path):
        print(f"Kept the files in {item.path} that sca did not write.")
    return True


def run_command(arguments: Namespace) -> None:
    config = load_config(*arguments.configfile)
    require_project(config)
    store = Store(config.store)
    items = list(list_items(store))  # before its users, so that an entry written meanwhile is not listed as unused
    users_by_key = find_users(store, arguments.configfile)
    for key in _list_unfinished_keys(items):
        users_by_key[key]["an unfinished run"] = None
    users = {item: users_by_key[item.key] | users_by_key[item.key.partition("-")[0]] for item in items}
    sizes = {item: item.get_size() / 1e6 for item in items}
    unused = [item for item in items if item.kind in ("replaced", "scratch") or not users[item]]
    for item in unused if arguments.action == "prune" else items:
        usage = "unused" if item in unused else ", ".join(users[item])
        print(f"{item.kind:8} {item.key}  {sizes[item]:7.2f} MB  {usage}")
    unused_size = sum(sizes[item] for item in unused)
    print(
        f"{store.root}: {len(items)} entries, {sum(sizes.values()):.1f} MB; {len(unused)} unused, {unused_size:.1f} MB."
    )
    if arguments.action == "prune" and unused:
        print("Unused means by no results directory, and by none of these configs at any scale.")
        if confirm_deletion(arguments.yes):
            print(f"Deleted {sum(_delete_item(store, item) for item in unused)} entries.")
