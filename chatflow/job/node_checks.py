"""What every worker checks as it starts: that its node has the run's folder, the user's code and the images."""

import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from chatflow.data.image_sources import DriverBytes
from chatflow.data.images import ImageRef
from chatflow.job.code_digest import file_digest
from chatflow.records.errors import Refused, RunFailed
from chatflow.storage.folder import Folder
from chatflow.storage.hub import Pins, remember_pins


def check_node(
    folder: Folder, token: str, code: Mapping[str, str], pins: Pins, images: Sequence[ImageRef] = ()
) -> None:
    """Refuses a node that lacks the run's folder or one of `images`, or on which a file of `code` has another digest.

    The worker then loads hub models from `pins`.
    """
    remember_pins(pins)
    if token:  # a job that writes nothing has none
        check_storage(folder, token)
    for file, digest in code.items():
        if not Path(file).is_file():
            raise Refused(f"{socket.gethostname()} has no {file}; submit the run as a Ray job with --working-dir")
        if file_digest(Path(file)) != digest:
            raise Refused(f"{file} has changed since the job began; undo that, or resume with --allow-changes")
    for image in images:
        _check_image(image)


def _check_image(image: ImageRef) -> None:
    try:
        image.read()
    except RunFailed as error:
        if isinstance(image.source, DriverBytes):
            raise Refused(
                f"data: {socket.gethostname()} cannot read the images that the data holds; set output_dir to an "
                "empty folder that every node shares, through which they are then passed"
            ) from None
        raise Refused(f"data: {error}") from None


def check_storage(folder: Folder, token: str) -> None:
    """Refuses a run folder that this node does not share with the driver, who wrote the file `token`."""
    try:
        if folder.exists(token):
            folder.write(probe := f"{token}-{uuid.uuid4().hex}", b"")
            return folder.remove(probe)
        problem = "is not the folder that the driver sees there"
    except RunFailed as error:
        problem = f"cannot be written ({error})"
    raise Refused(
        f"output_dir: on {socket.gethostname()}, {folder} {problem}. "
        "Use storage that every node shares, or an object store URI."
    )
