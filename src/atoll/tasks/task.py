"""What all tasks share: a model, its settings, and futures of findings."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, BinaryIO, ClassVar, Generic, TypeVar

from atoll.errors import InputError, ModelError
from atoll.runtime.compile import AnyModel
from atoll.runtime.net import Net
from atoll.tasks.model import TaskModel
from atoll.tasks.settings import NAMES, TaskSettings

if TYPE_CHECKING:
    from atoll.keys import Key

Answer = TypeVar("Answer")
Given = TypeVar("Given")
Self = TypeVar("Self", bound="Task")


class Task:
    """A model with all that must be done before and after it. Any number of threads may use one."""

    takes: ClassVar[tuple[str, ...]]  # Which of the settings.
    labels: Mapping[int, str] = {}

    def __init__(self, model: AnyModel, keywords: Mapping[str, object]) -> None:
        given = {name: value for name, value in keywords.items() if name in NAMES and value is not None}
        if unused := given.keys() - self.takes:
            raise InputError(
                f"a {type(self).__name__} takes no {min(unused)}=; it takes {', '.join(self.takes)}"
            )
        settings = TaskSettings().having(given)
        self._model = TaskModel.open(
            model, {name: value for name, value in keywords.items() if name not in NAMES}
        )
        try:
            self._settings = self._model.settings(settings)
            self._set_up(self._model, self._settings)
        except BaseException:
            self._model.close()
            raise
        vars(self._model).pop("description", None)  # It holds the whole graph.

    def _set_up(self, model: TaskModel, settings: TaskSettings) -> None:
        raise NotImplementedError

    def _misfit(self, wanted: str) -> ModelError:
        takes, gives = (
            ", ".join(str(list(p.shape)) for p in ports) for ports in (self.net.inputs, self.net.outputs)
        )
        return ModelError(
            f"a {type(self).__name__} needs a model that {wanted}, but this one takes {takes} and gives "
            f"{gives}; `atoll.compile` runs any model on arrays"
        )

    @property
    def net(self) -> Net:
        """The model alone."""
        return self._model.net

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        private_key: Key | None = None,
        *,
        targets: Sequence[str] | None = None,
    ) -> None:
        """Write a package, as a net does, that also holds the task's labels, settings and own code."""
        labels = {"labels": dict(self.labels) or None, "label_offset": 0 if self.labels else None}
        self._model.save(path, self._settings.having(labels), private_key, targets)

    def close(self) -> None:
        self._model.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {self.net!r}>"


class Pending(Future[Answer], Generic[Answer]):
    """The findings of a request. It can be awaited, and cancelled for as long as the request can."""

    def __init__(self, request: Future[Given], read: Callable[[Given], Answer]) -> None:
        super().__init__()
        self._stop, self._is_running = request.cancel, request.running

        def end(request: Future[Given]) -> None:
            try:
                answer = read(request.result())
            except CancelledError:
                Future.cancel(self)
                self.set_running_or_notify_cancel()  # Only this tells `concurrent.futures.wait`.
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(answer)

        request.add_done_callback(end)

    def cancel(self) -> bool:
        return self._stop() and super().cancel()

    def running(self) -> bool:
        return self._is_running()

    def __await__(self) -> Generator[object, None, Answer]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
