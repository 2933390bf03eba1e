"""`/slots`: what the slots are doing, and saving, restoring or erasing one. `/cache`: erasing everything."""

import asyncio
import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from server.api.erasing import deleted, deleting, erase
from server.api.exchange import get_service, owner, read_body, refuse_in_cluster, while_connected
from server.api.openapi import describe
from server.api.responses.history import history_of
from server.cache.disk import describe as describe_fault
from server.cache.format import CacheFileError, is_ours, owner_of, read_file, read_head, write_file
from server.cache.origin import Origin
from server.errors import NotServedError, RequestError
from server.request import Scope

logger = logging.getLogger(__name__)
router = APIRouter(tags=["slots"])

_MAX_NAME_BYTES = 255


class SlotFileBody(BaseModel):
    filename: str


@router.get("/slots")
async def list_slots(http: Request, fail_on_no_slot: str = "") -> list[dict[str, Any]]:
    service = get_service(http)
    if not service.settings.slots:
        raise NotServedError("/slots is turned off by --no-slots.")
    slots: list[dict[str, Any]] = service.slots.status(owner(http))["slots"]
    if fail_on_no_slot not in ("", "0", "false") and all(slot["is_processing"] for slot in slots):
        raise RequestError("No slot is free.", status=503, code="unavailable")
    return slots


@router.post("/slots/{slot_id}", openapi_extra=describe(SlotFileBody))
async def act_on_slot(http: Request, slot_id: int, action: str = "") -> dict[str, Any]:
    """`action` is save, restore or erase. It waits until the slot is idle."""
    service, who = get_service(http), owner(http)
    if action not in ("save", "restore", "erase"):
        raise RequestError("`action` must be save, restore or erase.", param="action")
    if action == "erase":
        erasing = service.slots.when_idle(slot_id, partial(service.slots.actions.erase, owner=who))
        length, deletion = await while_connected(http, erasing)
        await deleted(deletion)
        return {"id_slot": slot_id, "n_erased": length}
    if service.settings.slot_save_path is None:
        raise RequestError("Start the server with --slot-save-path to save or restore slots.", code="not_supported")
    name = (await read_body(http, SlotFileBody)).filename
    path = slot_file(service.settings.slot_save_path, who, name)
    if action == "restore" and not path.exists() and (common := _common_folder(http)):
        path = slot_file(common, who, name)
    began = time.perf_counter()
    counts = await (_save if action == "save" else _restore)(http, slot_id, who, path)
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - began)}
    return {"id_slot": slot_id, "filename": name, **counts, "timings": timings}


@router.delete("/cache")
async def purge(http: Request) -> dict[str, bool]:
    """Erase all that the caller's key has stored: cached state in every tier, slot files and responses."""
    service, who = get_service(http), owner(http)
    refuse_in_cluster(http, "be purged")
    history_of(http).clear()
    service.forget(who)
    await erase(service, partial(service.slots.actions.purge, who))
    if folder := service.settings.slot_save_path:
        with deleting("--slot-save-path"):
            await asyncio.to_thread(_delete_slot_files, folder, who)
            if common := _common_folder(http):
                await asyncio.to_thread(_delete_slot_files, common, who, service.slots.origin)
    return {"deleted": True}


def slot_file(folder: Path, who: str, name: str) -> Path:
    """Each owner's files have a folder of their own, which no name can leave."""
    plain = name.isprintable() and name == name.strip() and not set(name) & set('/\\:*?"<>|')
    if not name or not plain or name.startswith(".") or len(name.encode()) > _MAX_NAME_BYTES:
        raise RequestError(
            f"`filename` must be a plain name of at most {_MAX_NAME_BYTES} bytes: no folder, and no leading dot.",
            param="filename",
        )
    path = _own_folder(folder, who) / name
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise RequestError("`filename` names a link, a folder or a special file.", param="filename")
    return path


def _own_folder(folder: Path, who: str) -> Path:
    return folder / f"key-{who[:32]}" if who else folder


def _common_folder(http: Request) -> Path | None:
    """Behind a router: the folder that all its models can restore from."""
    return getattr(http.app.state, "common_slots", None)


def _delete_slot_files(folder: Path, who: str, model: Origin | None = None) -> None:
    """With `model`, only those that are surely its own."""
    own = _own_folder(folder, who)
    for path in filter(is_ours, own.iterdir()) if own.exists() else ():
        # A damaged file names no owner, and still holds a prompt.
        if model is None:
            unwanted = owner_of(path) in (who, None)
        else:
            unwanted = owner_of(path) == who and model.is_same_model(read_head(path).origin)
        if unwanted:
            path.unlink(missing_ok=True)


async def _save(http: Request, slot_id: int, who: str, path: Path) -> dict[str, int]:
    slots = get_service(http).slots
    key, saved = await while_connected(http, slots.when_idle(slot_id, partial(slots.actions.save, owner=who)))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        written = await asyncio.to_thread(write_file, path, slots.origin, key.scope, saved, key.reply_start)
    except FileExistsError:
        message = "`filename` names a file that is not a slot file, which is never replaced. Choose another name."
        raise RequestError(message, param="filename") from None
    except OSError as error:
        raise RequestError(f"The file cannot be written ({error.strerror}).", status=507) from None
    return {"n_saved": len(saved.tokens), "n_written": written}


async def _restore(http: Request, slot_id: int, who: str, path: Path) -> dict[str, int]:
    slots = get_service(http).slots
    try:
        head, saved = await asyncio.to_thread(read_file, path)
    except (CacheFileError, OSError) as error:
        raise RequestError(f"The file {describe_fault(error)}.", param="filename") from None
    differences = slots.origin.differences(head.origin)
    if not slots.origin.is_same_model(head.origin):
        raise RequestError("The file was saved from another model.", param="filename")
    if differences:
        logger.info("A slot file was made with another %s, so its tokens are evaluated again", ", ".join(differences))
    restore = partial(
        slots.actions.restore,
        scope=Scope(who, head.scope.salt, head.scope.adapters),
        saved=slots.origin.usable_part(saved, head.origin),
        reply_start=head.reply_start,
        trusted=not differences,
    )
    if evaluation := await while_connected(http, slots.when_idle(slot_id, restore)):
        await asyncio.wrap_future(evaluation)
    return {"n_restored": len(head.tokens), "n_read": head.file_bytes}
