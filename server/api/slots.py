"""`/slots`: what the slots are doing, and saving, restoring or erasing one."""

import asyncio
import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from server.api.exchange import get_service, owner, read_body
from server.api.openapi import describe
from server.cache.disk import describe as describe_fault
from server.cache.format import CacheFileError, read_file, write_file
from server.cache.keys import Scope, digest
from server.errors import RequestError
from server.service import Service

logger = logging.getLogger(__name__)
router = APIRouter(tags=["slots"])

_MAX_NAME_BYTES = 255


class SlotFileBody(BaseModel):
    filename: str


@router.get("/slots")
async def list_slots(http: Request, fail_on_no_slot: str = "") -> list[dict[str, Any]]:
    service = get_service(http)
    if not service.settings.slots:
        raise RequestError("/slots is turned off by --no-slots.", status=404, code="not_supported")
    slots: list[dict[str, Any]] = service.slots.status(owner(http))["slots"]
    if fail_on_no_slot not in ("", "0", "false") and all(slot["is_processing"] for slot in slots):
        raise RequestError("No slot is free.", status=503, code="unavailable")
    return slots


@router.post("/slots/{slot_id}", openapi_extra=describe(SlotFileBody))
async def act_on_slot(http: Request, slot_id: int, action: str = "") -> dict[str, Any]:
    """`action` is save, restore or erase. It waits until the slot is idle."""
    service, who = get_service(http), digest(owner(http))
    if action not in ("save", "restore", "erase"):
        raise RequestError("`action` must be save, restore or erase.", param="action")
    if action == "erase":
        erased = service.slots.when_idle(slot_id, partial(service.slots.actions.erase, owner=who))
        return {"id_slot": slot_id, "n_erased": await asyncio.wrap_future(erased)}
    if service.settings.slot_save_path is None:
        raise RequestError("Start the server with --slot-save-path to save or restore slots.", code="not_supported")
    name = (await read_body(http, SlotFileBody)).filename
    path = slot_file(service.settings.slot_save_path, who, name)
    began = time.perf_counter()
    counts = await (_save if action == "save" else _restore)(service, slot_id, who, path)
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - began)}
    return {"id_slot": slot_id, "filename": name, **counts, "timings": timings}


def slot_file(folder: Path, who: str, name: str) -> Path:
    """Each owner's files have a folder of their own, which no name can leave."""
    plain = name.isprintable() and name == name.strip() and not set(name) & set('/\\:*?"<>|')
    if not name or not plain or name.startswith(".") or len(name.encode()) > _MAX_NAME_BYTES:
        raise RequestError(
            f"`filename` must be a plain name of at most {_MAX_NAME_BYTES} bytes: no folder, and no leading dot.",
            param="filename",
        )
    path = (folder / f"key-{who[:32]}" if who else folder) / name
    if path.is_symlink() or path.is_dir():
        raise RequestError("`filename` names a link or a folder.", param="filename")
    return path


async def _save(service: Service, slot_id: int, who: str, path: Path) -> dict[str, int]:
    slots = service.slots
    scope, snapshot = await asyncio.wrap_future(slots.when_idle(slot_id, partial(slots.actions.save, owner=who)))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        written = await asyncio.to_thread(write_file, path, slots.origin, scope, snapshot)
    except OSError as error:
        raise RequestError(f"The file cannot be written ({error.strerror}).", status=507) from None
    return {"n_saved": len(snapshot.tokens), "n_written": written}


async def _restore(service: Service, slot_id: int, who: str, path: Path) -> dict[str, int]:
    slots = service.slots
    try:
        head, snapshot = await asyncio.to_thread(read_file, path)
    except (CacheFileError, OSError) as error:
        raise RequestError(f"The file {describe_fault(error)}.", param="filename") from None
    differences = slots.origin.differences(head.origin)
    if {"model", "vocabulary"} & set(differences):
        raise RequestError("The file was saved from another model.", param="filename")
    if differences:
        logger.info("A slot file was made with another %s, so its tokens are evaluated again", ", ".join(differences))
    restore = partial(
        slots.actions.restore, scope=Scope(who, head.scope.salt), snapshot=snapshot, trusted=not differences
    )
    if evaluation := await asyncio.wrap_future(slots.when_idle(slot_id, restore)):
        await asyncio.wrap_future(evaluation)
    return {"n_restored": len(head.tokens), "n_read": head.file_bytes}
