"""Lets the workers of a cluster read the images that the data holds in itself."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from chatflow.compiler.preflight import JobSpec
from chatflow.data.image_store import ImageStore
from chatflow.data.images import ImageRef
from chatflow.records.errors import RunFailed
from chatflow.runtime.fork_server import joins_cluster
from chatflow.storage.byte_range import ByteRange
from chatflow.storage.folder import Folder


@contextmanager
def sharing_images(job: JobSpec, folder: Folder, token: str, local: bool) -> Iterator[None]:
    """Keeps a copy of the images in `folder` during the block, if the workers may be on other machines.

    An empty `token` means that the job may not write there. The copies' names begin with the token, so the next job
    removes those that a killed one has left.
    """
    with ExitStack() as stack:
        for number, store in enumerate(_stores(job)):
            if store.embedded_bytes and token and not local and joins_cluster():
                stack.enter_context(_copied(store, folder, f"{token}-images-{number}"))
        yield


def images_to_try(job: JobSpec) -> list[ImageRef]:
    """A few images, by which a worker finds out whether it can read them all."""
    return [image for store in _stores(job) for image in store.first_of_each_kind()]


def _stores(job: JobSpec) -> list[ImageStore]:
    return [split.dataset.images for split in (job.train, job.eval) if split]


@contextmanager
def _copied(store: ImageStore, folder: Folder, name: str) -> Iterator[None]:
    size = f"{store.embedded_bytes / 1e6:,.1f} MB"
    logging.getLogger("chatflow").info("Copying %s of images to %s, for the workers to read.", size, folder)
    try:
        folder.write_blocks(name, store.blocks())
        store.use_copy(partial(ByteRange, folder, name))
        yield
    finally:
        store.use_copy(None)
        with suppress(RunFailed):
            folder.remove(name)
